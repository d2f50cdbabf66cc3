# MMLU (Hendrycks et al. 2021, MIT)
prompt: |-
  {question}
  {options}
  Answer with one letter: {letters}.
opener: "Answer:"
grader: letter
max_new_tokens: 1
keep_repeats: true
answer: answer
first_option: 0
max_fit: 4000
hub:
  data: cais/mmlu
  options: choices
  parts:
    - {config: all, split: auxiliary_train, use: fit}
    - {config: all, split: validation, use: validation}
    - {config: all, split: test, use: test}
folder:
  name: mmlu
  header: [question, A, B, C, D, answer]
  options: [A, B, C, D]
  parts:
    - {files: auxiliary_train/*.csv, use: fit, required: false}
    - {files: dev/*.csv, use: fit}
    - {files: val/*.csv, use: validation}
    - {files: test/*.csv, use: test}
