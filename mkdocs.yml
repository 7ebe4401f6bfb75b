# The manual as a site. `make docs` builds it into site/ with Zensical.
site_name: Backstay
site_description: A Python runtime for LLM agents that take real actions.
strict: true
validation:
  links:
    not_found: warn
    anchors: warn

theme:
  font: false  # or each page would fetch fonts from another host
  icon:
    logo: lucide/sailboat
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/sun, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/moon, name: Switch to light mode}
extra_css:
  - site.css

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Start:
      - index.md
      - tutorial.md
      - guarantees.md
      - security.md
      - coming-from.md
      - benchmarks.md
      - glossary.md
  - Guides:
      - guides/index.md
      - Build an agent:
          - guides/agents.md
          - guides/models.md
          - guides/runs.md
          - guides/events.md
          - guides/subagents.md
          - guides/handoffs.md
          - guides/support.md
          - guides/workflows.md
      - Stay in control:
          - guides/approvals.md
          - guides/overtaking.md
          - guides/waits.md
          - guides/permissions.md
          - guides/budgets.md
          - guides/secrets.md
          - guides/masking.md
      - Act and undo:
          - guides/sandboxes.md
          - guides/sql.md
          - guides/undo.md
          - guides/undo-files.md
      - Give the model context:
          - guides/prompts.md
          - guides/context.md
          - guides/memory.md
          - guides/skills.md
      - Test and improve:
          - guides/testing.md
          - guides/evaluation.md
          - guides/learning.md
      - Use and serve agents:
          - guides/command-line.md
          - guides/terminal-agent.md
          - guides/server.md
          - guides/web.md
          - guides/stored-agents.md
          - guides/schedules.md
      - Connect other systems:
          - guides/mcp.md
          - guides/ag-ui.md
          - guides/tracing.md
      - Operate:
          - guides/store.md
          - guides/deploying.md
          - guides/operating.md
  - Reference:
      - reference/index.md
      - Build an agent:
          - reference/agents.md
          - reference/models.md
          - reference/local-models.md
          - reference/runs.md
          - reference/events.md
          - reference/subagents.md
          - reference/handoffs.md
          - reference/workflows.md
      - Stay in control:
          - reference/approvals.md
          - reference/overtaking.md
          - reference/waits.md
          - reference/permissions.md
          - reference/budgets.md
          - reference/secrets.md
          - reference/masking.md
      - Act and undo:
          - reference/sandboxes.md
          - reference/sql.md
          - reference/undo.md
          - reference/undo-files.md
      - Give the model context:
          - reference/prompts.md
          - reference/context.md
          - reference/memory.md
          - reference/skills.md
      - Test and improve:
          - reference/testing.md
          - reference/evaluation.md
          - reference/learning.md
      - Use and serve agents:
          - reference/command-line.md
          - reference/terminal-agent.md
          - reference/server.md
          - reference/web.md
          - reference/stored-agents.md
          - reference/schedules.md
      - Connect other systems:
          - reference/mcp.md
          - reference/ag-ui.md
          - reference/tracing.md
      - Operate:
          - reference/store.md
          - reference/platforms.md
          - reference/deploying.md
          - reference/operating.md
  - Python API:
      - reference/api/index.md
      - Modules:
          - reference/api/runtime.md
          - reference/api/backstay.md
          - reference/api/errors.md
          - reference/api/evaluation.md
          - reference/api/events.md
          - reference/api/inputs.md
          - reference/api/mcp.md
          - reference/api/otel.md
          - reference/api/learning.md
          - reference/api/memory.md
          - reference/api/models.md
          - reference/api/sandbox.md
          - reference/api/schedules.md
          - reference/api/server.md
          - reference/api/skills.md
          - reference/api/sql.md
          - reference/api/stores.md
          - reference/api/testing.md
          - reference/api/testing-sandbox.md
          - reference/api/text.md
          - reference/api/types.md
      - Services:
          - reference/api/rt-agents.md
          - reference/api/rt-learning.md
          - reference/api/rt-memory.md
          - reference/api/rt-operations.md
          - reference/api/rt-schedules.md
          - reference/api/rt-skills.md
          - reference/api/rt-uploads.md
          - reference/api/rt-users.md
  - Development:
      - architecture.md
      - contributing.md
