// Drives the official AG-UI client, which rejects a stream that breaks the protocol. One JSON line in, one out.
const { HttpAgent } = require("@ag-ui/client");
const agents = {};
const warnings = [];
console.warn = (...words) => warnings.push(words.join(" "));

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    const { url, threadId, headers, say, results, leaveAt, ...parameters } = JSON.parse(line);
    const agent = (agents[url] ??= new HttpAgent({ url, threadId, headers }));
    for (const each of results ?? []) agent.addMessage({ id: crypto.randomUUID(), role: "tool", ...each });
    if (say) agent.addMessage({ id: crypto.randomUUID(), role: "user", content: say });
    const events = [];
    const onEvent = ({ event }) => {
      events.push(event);
      if (leaveAt === event.type) agent.abortRun();
    };
    const error = await agent.runAgent(parameters, { onEvent }).then(() => null, String);
    console.log(JSON.stringify({ events, error, messages: agent.messages, warnings: warnings.splice(0) }));
  }
})();
