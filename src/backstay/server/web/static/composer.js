// Where a message is written: pickers, attachments and mentions. A draft outlives a reload.
import { upload } from "./api.js";
import { fill, h, icon } from "./dom.js";
import { guarded, iconButton, select, toast } from "./ui.js";

const newId = () => `run_${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;

/** `send(body, attachments)` starts a run, `stop()` cancels one, and `mentionable()` gives the names to offer after @. */
export function composer({ thread, agents, agent, catalog, send, stop, mentionable }) {
  const draft = `backstay-draft:${thread}`;
  let attachments = [];
  let runId = newId(); // the same until the message changes, so that sending it again cannot start a second run

  const picker = (label, choices, value = sessionStorage.getItem(`backstay-${label}`)) =>
    select(
      {
        "aria-label": label,
        title: label,
        value,
        onchange: ({ target }) => sessionStorage.setItem(`backstay-${label}`, target.value),
      },
      choices,
    );
  const pickers = {
    agent: picker(
      "Agent",
      agents.map(({ name }) => name),
      agent,
    ),
    model: picker("Model", [["", "Default model"], ...catalog.models]),
    skill: h("select", { "aria-label": "Skill", title: "Skill" }),
  };
  function offerSkills() {
    const skills = agents.find(({ name }) => name === pickers.agent.value)?.skills ?? [];
    fill(
      pickers.skill,
      ["", ...skills].map((value) => h("option", { value }, value || "No skill")),
    ).hidden = !skills.length;
  }
  pickers.agent.addEventListener("change", offerSkills);
  pickers.model.hidden = !catalog.models.length;
  offerSkills();
  const picked = () =>
    Object.fromEntries(Object.entries(pickers).map(([name, { value }]) => [name, value || undefined]));

  const chips = h(".actions");
  const setAttachments = (list) => {
    const chip = (each) =>
      h(
        "span.chip",
        icon("file"),
        h("span.clip", each.name),
        iconButton(`Remove ${each.name}`, "close", () => setAttachments(attachments.filter((other) => other !== each))),
      );
    fill(chips, (attachments = list).map(chip));
    runId = newId();
  };
  let uploading = Promise.resolve();
  function attach(files) {
    for (const file of files) {
      uploading = uploading
        .then(() => (chips.append(h("span.chip.muted", `Uploading ${file.name}…`)), upload(file.name, file)))
        .then(
          (stored) => setAttachments([...attachments, stored]),
          (error) => (setAttachments(attachments), toast(error.message, "bad")),
        );
    }
  }
  const chooser = h("input", {
    type: "file",
    multiple: true,
    hidden: true,
    onchange: () => (attach([...chooser.files]), (chooser.value = "")),
  });
  const takeFiles = (event) => {
    const { files } = event.clipboardData ?? event.dataTransfer;
    if (files.length) (event.preventDefault(), attach([...files]));
  };

  const offers = h("ul.offers", { id: "offers", role: "listbox", "aria-label": "Mentions" });
  const typedMention = () => /(?<=^|\s)@([^\s"]*)$/.exec(text.value.slice(0, text.selectionStart).slice(-300));
  function offer() {
    const typed = typedMention()?.[1].toLowerCase();
    const names = typed === undefined ? [] : mentionable().filter((name) => name.toLowerCase().includes(typed));
    const option = (name, n) =>
      h(
        "li.clip",
        { id: `offer-${n}`, role: "option", onmousedown: (event) => (event.preventDefault(), mention(name)) },
        name,
      );
    fill(offers, names.slice(0, 8).map(option));
    highlight(offers.firstChild);
  }
  function highlight(option) {
    for (const each of offers.children) each.ariaSelected = String(each === option);
    text.setAttribute("aria-activedescendant", option?.id ?? "");
  }
  function mention(name) {
    const end = text.selectionStart;
    text.setRangeText(/\s/.test(name) ? `@"${name}" ` : `@${name} `, end - typedMention()[0].length, end, "end");
    changed();
  }

  function changed() {
    runId = newId();
    sessionStorage.setItem(draft, text.value.slice(0, 100_000));
    offer();
  }
  function onkeydown(event) {
    const current = offers.querySelector("[aria-selected=true]");
    const inList = current && {
      ArrowDown: () => highlight(current.nextSibling ?? offers.firstChild),
      ArrowUp: () => highlight(current.previousSibling ?? offers.lastChild),
      Escape: () => fill(offers),
      Enter: () => mention(current.textContent),
      Tab: () => mention(current.textContent),
    };
    const action = (inList ?? { Enter: () => node.requestSubmit() })[event.key];
    if (action && !event.shiftKey && !event.isComposing) (event.preventDefault(), action());
  }
  const text = h("textarea", {
    "aria-label": "Message",
    "aria-controls": "offers",
    "data-focus": matchMedia("(hover: hover)").matches, // a phone's keyboard would cover the thread
    value: sessionStorage.getItem(draft),
    oninput: changed,
    onkeydown,
    onpaste: takeFiles,
    onblur: () => fill(offers),
  });

  async function submit() {
    await uploading;
    const prompt = text.value;
    if (!prompt.trim() && !attachments.length) return text.focus();
    await send({ ...picked(), prompt, run_id: runId, uploads: attachments.map(({ id }) => id) }, attachments);
    if (text.value.startsWith(prompt)) text.value = text.value.slice(prompt.length);
    pickers.skill.value = "";
    setAttachments([]);
    changed();
  }
  const stopper = iconButton("Stop", "stop", stop);
  const sender = h(
    "button.icon.primary",
    { "aria-label": "Send", title: "Send (Enter). Shift+Enter starts a new line." },
    icon("send"),
  );
  const node = h(
    "form.composer",
    {
      onsubmit: guarded(submit),
      onchange: () => (runId = newId()),
      ondrop: takeFiles,
      ondragover: (event) => event.preventDefault(),
    },
    offers,
    chips,
    text,
    h(
      "footer",
      iconButton("Attach files", "attach", () => chooser.click()),
      chooser,
      h(".pickers", Object.values(pickers)),
      stopper,
      sender,
    ),
  );
  node.picked = picked;
  node.setBusy = (busy) => {
    stopper.hidden = !busy;
    node.classList.toggle("steering", busy);
    text.placeholder = busy ? "Add a message for its next step" : "Write a message, or @ a file";
  };
  node.setBusy(false);
  return node;
}
