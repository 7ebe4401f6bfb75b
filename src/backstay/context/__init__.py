"""The prompt: what goes into it, and how it is kept within the model's window.

    composer.py   makes a run's instructions (`templates.py`), and adds what a message mentions (`mentions.py`)
    window.py     is the loop's `PromptShaper`: it decides when to compact, `reduction.py` how, and `summary.py` asks
    view.py       builds the prompt from the messages and the latest compaction
    recall.py     is the tool with which the model reads what was left out

It imports `guard`, `loop`, `journal` and `core`.
"""
