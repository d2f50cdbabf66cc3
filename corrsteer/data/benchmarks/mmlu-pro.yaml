# MMLU-Pro (Wang et al. 2024, Apache-2.0)
prompt: |-
  {question}
  {options}
  Answer with one letter: {letters}.
opener: "Answer:"
grader: letter
max_new_tokens: 1
keep_repeats: true
options: options
answer: answer  # Not answer_index, which is wrong in question 3983.
max_fit: 4000
hub:
  data: TIGER-Lab/MMLU-Pro
  parts: [{split: test}]
folder:
  name: mmlu-pro
  parts: [{files: test*}]
