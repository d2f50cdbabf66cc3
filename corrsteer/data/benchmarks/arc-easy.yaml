# ARC-Easy (Clark et al. 2018, CC BY-SA 4.0)
prompt: |-
  {question}
  {options}
  Answer with one letter: {letters}.
opener: "Answer:"
grader: letter
max_new_tokens: 1
keep_repeats: true
options: choices.text
answer: answerKey
first_option: 1  # Some rows number their options.
hub:
  data: allenai/ai2_arc
  parts:
    - {config: ARC-Easy, split: train, use: fit}
    - {config: ARC-Easy, split: validation, use: validation}
    - {config: ARC-Easy, split: test, use: test}
folder:
  name: arc-easy
  parts:
    - {files: train*, use: fit}
    - {files: validation*, use: validation}
    - {files: test*, use: test}
