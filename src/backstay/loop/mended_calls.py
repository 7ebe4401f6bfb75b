"""Mends the calls of a reply before it is stored, so that rules, approvers and the tool all see the same arguments."""

import msgspec

from backstay.core.endpoint import Reply, Request
from backstay.core.mending import Mender
from backstay.core.messages import Call
from backstay.loop.toolbox import Toolbox


class CallMender:
    """Mends the replies of one run."""

    def __init__(self, tools: Toolbox) -> None:
        self._tools = tools
        self._menders: dict[str, Mender] = {}

    def mend(self, reply: Reply, request: Request) -> Reply:
        """Return the reply with its calls mended. One that was cut off, or ended in any other way, is left alone."""
        if reply.stop != "end":
            return reply
        parts = tuple([self._call(part, request) if isinstance(part, Call) else part for part in reply.message.parts])
        if parts == reply.message.parts:
            return reply
        return msgspec.structs.replace(reply, message=msgspec.structs.replace(reply.message, parts=parts))

    def _call(self, call: Call, request: Request) -> Call:
        tool = self._tools.get(call.name)
        spec = tool.spec if tool else next((each for each in request.tools if each.name == call.name), None)
        if spec is None:
            return call
        if call.name not in self._menders:
            self._menders[call.name] = Mender(spec)
        arguments = self._menders[call.name].mend(call.arguments)
        if tool:
            arguments = tool.parameters.with_exact_decimals(arguments)
        return call if arguments is call.arguments else msgspec.structs.replace(call, arguments=arguments)
