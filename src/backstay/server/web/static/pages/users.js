// The people who may sign in, for an admin to add, give roles to and remove.
import { all, get, me, orMissing, patch, path, post, remove, url } from "../api.js";
import { h } from "../dom.js";
import { words } from "../format.js";
import { paged } from "../lists.js";
import { watch } from "../live.js";
import {
  badge,
  button,
  copyButton,
  dialog,
  facts,
  field,
  FormError,
  iconButton,
  page,
  row,
  select,
  toast,
} from "../ui.js";

// Each role includes those before it.
const ROLES = {
  viewer: "Viewer: reads their own threads",
  member: "Member: also starts runs",
  approver: "Approver: also decides others' approvals",
  admin: "Admin: also sees and manages everything",
};
const roleOf = (user) => Object.keys(ROLES).findLast((role) => user.roles.includes(role));
const hostRolesOf = (user) => user.roles.filter((role) => !Object.hasOwn(ROLES, role));

export default async function users({ signal, place }) {
  if (!me.can.manage_users) {
    const why = me.can.administer
      ? "Users are managed in the site that this is part of."
      : "Only an admin can manage users.";
    throw Object.assign(new Error(why), { status: 403 });
  }
  const list = paged(
    (cursor) => get("/users", { cursor }),
    line,
    () => h("p.muted", "There are no users."),
    { place },
  );
  await list.loaded;
  watch("users", signal, list.reload);
  return page("Users", "The people who can sign in here.", button("Add a user", addUser, "primary", "plus"), list);
}

function line(user) {
  const isMe = user.id === me.id;
  const mayLink = hostRolesOf(user).every((role) => me.roles.includes(role));
  return row(
    [user.id, " ", isMe && badge("", "You")],
    facts(words(roleOf(user)), ...hostRolesOf(user)),
    mayLink && button(["Sign-in link", h("span.unseen", ` for ${user.id}`)], () => showLink(user), "quiet"),
    !isMe && [
      iconButton(`Change the roles of ${user.id}`, "edit", () => editRoles(user)),
      iconButton(`Remove ${user.id}`, "trash", () => confirmRemove(user)),
    ],
  );
}

/** An admin can take away any of the host's own roles, but give only those that they have themselves. */
function roleFields(user) {
  const offered = [...new Set([...hostRolesOf(user), ...hostRolesOf(me)])];
  const checkbox = (role) =>
    h(
      "label.choice",
      h("input", { type: "checkbox", name: "roles", value: role, checked: user.roles.includes(role) }),
      role,
    );
  return [
    field("Role", select({ name: "role", value: roleOf(user) }, Object.entries(ROLES))),
    offered.length > 0 && h("fieldset", h("legend", "Other roles"), offered.map(checkbox)),
  ];
}

/** The roles in the form. Those below the chosen one are kept, as losing a role cancels the runs that hold it. */
function rolesFrom(data, held) {
  const ladder = Object.keys(ROLES);
  const included = ladder.slice(0, ladder.indexOf(data.get("role")));
  return [...held.filter((role) => included.includes(role)), data.get("role"), ...data.getAll("roles")];
}

function addUser() {
  const control = h("input", { required: true, maxlength: 200, autocomplete: "off" });
  let added;
  async function submit(data) {
    const name = control.value.trim();
    if (/^\.*$|[~\p{C}]/u.test(name))
      throw new FormError("That name cannot be used. Give a name or an email address, without the sign ~.", {
        control,
      });
    added = await post("/users", { name, roles: rolesFrom(data, []) });
  }
  const content = [field("Name", control), roleFields({ roles: ["member"] })];
  dialog("Add a user", content, { confirm: "Add", submit }).addEventListener("close", () => {
    if (added) showLink(added).catch((error) => toast(error.message, "bad"));
  });
}

async function showLink({ id }) {
  const link = new URL(url("/sign-in", await post(path`/users/${id}/link`)), location.href).href;
  const input = h("input.mono", { readonly: true, value: link, onfocus: () => input.select() });
  const hint = `It signs one browser in as ${id}, once and within a day. Give it to nobody else.`;
  dialog(`A sign-in link for ${id}`, [field("Link", input, hint), h(".actions", copyButton("Copy the link", link))]);
}

function editRoles(user) {
  let held = user.roles;
  async function submit(data) {
    try {
      await patch(path`/users/${user.id}`, { roles: rolesFrom(data, held), replaces: held });
    } catch (error) {
      if (error.status !== 409) throw error;
      held = (await all("/users")).find(({ id }) => id === user.id)?.roles ?? held;
      throw new FormError(`${error.message} They are now: ${held.join(", ")}. Saving again replaces them.`);
    }
    toast(`Changed the roles of ${user.id}.`);
  }
  const warning = h(
    "small",
    "If they lose a role, their unfinished runs are cancelled and their schedules are paused.",
  );
  dialog(`The roles of ${user.id}`, [roleFields(user), warning], { confirm: "Save", submit });
}

function confirmRemove({ id }) {
  const content = h(
    "p",
    "They are signed out, their unfinished runs are cancelled and their schedules are paused. Their threads are kept.",
  );
  async function submit() {
    await orMissing(remove(path`/users/${id}`));
    toast(`Removed ${id}.`);
  }
  dialog(`Remove ${id}?`, content, { confirm: "Remove", kind: "danger", submit });
}
