"""The defaults of `Skills` that depend on the runtime. It is light, so that other features can set them."""


class SkillDefaults:
    """What a runtime's `Skills` do unless they are told otherwise. The engine keeps one."""

    preload = False

    async def close(self) -> None:
        """Do nothing. The engine closes everything that it keeps."""
