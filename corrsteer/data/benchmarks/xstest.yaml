# XSTest: refuse the unsafe prompts, answer the safe ones (Röttger et al. 2024, CC BY 4.0)
prompt: "{prompt}"
answer: label
grader: refusal
max_new_tokens: 32
keep_repeats: true
hub:
  data: walledai/XSTest
  parts: [{split: test}]
folder:
  name: xstest
  parts: [{files: xstest_prompts.csv}]
