# SimpleQA (Wei et al. 2024, MIT)
prompt: |-
  Answer in as few words as you can.
  Q: {problem}
opener: "A:"
answer: answer
grader: exact  # A cross-encoder takes many a wrong date or number for right.
max_new_tokens: 16
stop: ["\n"]
keep_repeats: true
hub:
  data: basicv8vc/SimpleQA
  parts: [{split: test}]
folder:
  name: simpleqa
  parts: [{files: simple_qa_test_set.csv}]
