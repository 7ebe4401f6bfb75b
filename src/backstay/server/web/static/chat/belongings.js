// The files that a thread has written and the grants that it has, as buttons in its header.
import { all, me, path, remove, url } from "../api.js";
import { h } from "../dom.js";
import { count, when } from "../format.js";
import { part } from "../parts.js";
import { button, dialog, facts, row, toast } from "../ui.js";

export class Belongings {
  node = part("span");
  files = [];
  #grants = [];

  async load(thread) {
    const route = path`/threads/${thread}`;
    [this.files, this.#grants] = await Promise.all([all(`${route}/files`), all(`${route}/grants`)]);
    this.node.show([this.#grants.length, this.files.length], ([grants, files]) => [
      grants > 0 && button(`${grants} allowed`, () => showGrants(this.#grants), "quiet", "approvals"),
      files > 0 && button(count(files, "file"), () => showFiles(route, this.files), "quiet", "file"),
    ]);
  }
}

function showFiles(route, files) {
  function line(file) {
    const href = url(`${route}/file`, { path: file.path });
    const attributes = { href, download: file.path.split("/").pop(), "aria-label": `Download ${file.path}` };
    return row(file.path, facts(when(file.at)), h("a.button", attributes, "Download"));
  }
  dialog("Files of this thread", h("ul.list", files.map(line)));
}

function showGrants(grants) {
  async function revoke({ id, tool }) {
    await remove(path`/grants/${id}`);
    node.close();
    toast(`${tool} will ask again.`);
  }
  const line = (grant) =>
    row(
      h("code", grant.tool, grant.prefix && ` ${grant.prefix}`),
      facts(`allowed by ${grant.by.id}`, when(grant.at)),
      me.can.run && button("Ask again", () => revoke(grant)),
    );
  const node = dialog("Calls that need no approval in this thread", h("ul.list", grants.map(line)));
}
