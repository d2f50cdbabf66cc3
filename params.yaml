# Each pack here is built by `dvc repro`, and gated and promoted by `corrsteer refit`.
# docs/settings.md in CorrSteer's repository lists every setting.
packs:
  routing:
    seed: 0
    model:
      id: HuggingFaceTB/SmolLM2-135M-Instruct
    task:
      data: data/support_messages.csv
      prompt: |-
        Which team does this text belong to: account, billing, sales, shipping, technical?
        Text: {message}
      opener: "Team:"
      answer: team
      grader: label
      labels: [account, billing, sales, shipping, technical]
    variants: [S, A, P, D]
    trigger: template  # which prompts are steered: template, probe or none (all of them)
    task_only: false  # true turns off the anchor and the drift rule
    gate:
      min_gain: 0.01
      alpha: 0.05
      max_ser: 0.35
      max_broken: 0.10  # a fraction of the test examples; an integer is a count
      max_changed: null
      min_kept: 0.98
      max_guard_drop: 0.02
      max_guard_drop_bound: 0.05
    schedule:  # runs while `corrsteer up` does
      cron: "0 3 * * *"
      timezone: UTC
