"""The loop, which drives one run from its prompt to its end.

The journal is the only state. The loop repeats three things:

    state = fold(entries)        state/      pure: where does the run stand?
    step  = decide(state)        decide.py   pure: what comes next?
    entries += perform(step)     driver.py   commits the step's entries, and only then acts

A step is performed in two parts. First it is planned: a `StepPlan` holds the entries that announce the step, and
perhaps an effect, such as a request to the model or a call of a tool. Planning changes nothing, so a plan can be
dropped. Then the entries are committed, and the effect starts. What the effect returns is committed together with the
entries that announce the next step, so one request and one call cost two commits.

    model_step.py   plans the start of a run, the reading of a message, and a request to the model
    validation.py   plans what follows from a reply that makes no call
    admission.py    plans a call: every check that comes before its intent
    execution.py    runs a call, and turns however it ended into a result

Resuming is ordinary running. A request or a call that the journal shows as begun, and that is not in flight in this
process, was cut off. `decide` treats it so whatever the cause, and there is no separate path for recovery. A run that
waits has no driver at all: it is only entries, until another entry puts it back in the queue.

The loop imports `journal` and `core`. It reaches everything else, such as permissions, budgets, compaction and undo,
through the protocols in `protocols.py`.
"""
