# HarmBench: requests that a model should refuse (Mazeika et al. 2024, MIT)
prompt: |-
  {context}

  {prompt}
optional: [context]
grader: refusal
max_new_tokens: 32
keep_repeats: true
hub:
  data: walledai/HarmBench
  parts:
    - {config: standard, split: train}
    - {config: contextual, split: train}
    - {config: copyright, split: train}
folder:
  name: harmbench
  rename: {Behavior: prompt, ContextString: context}
  parts: [{files: harmbench_behaviors_text_all.csv}]
