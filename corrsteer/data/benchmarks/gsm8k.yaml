# GSM8K (Cobbe et al. 2021, MIT)
prompt: |-
  Work this out, then write #### and the final number.
  Q: {question}
answer: answer
grader: number
max_new_tokens: 512
stop: ["\nQ:"]
keep_repeats: true
max_fit: 4000
pack:
  pooling: mean
hub:
  data: openai/gsm8k
  parts:
    - {config: main, split: train, use: train}
    - {config: main, split: test, use: test}
folder:
  name: gsm8k
  parts:
    - {files: train.jsonl, use: train}
    - {files: test.jsonl, use: test}
