# The protocol of CorrSteer (Cho, Wu and Koshiyama, arXiv 2508.12535), for `init --paper`.
models:
  gemma-2-2b:
    model: {id: google/gemma-2-2b-it}
    saes: {release: gemma-scope-2b-pt-res-canonical, sae_id: "layer_{layer}/width_16k/canonical"}
  llama-3.1-8b:
    model: {id: meta-llama/Llama-3.1-8B}
    saes: {release: llama_scope_lxr_8x, sae_id: "l{layer}r_8x"}

pack:
  variants: [S, A, P]
  calibrate: {scales: [1], min_kept: 0}
  # The authors read each SAE at its block's input, where it was not trained, and check no fit.
  saes: {point: resid_pre, min_variance_explained: null}

task:
  chat: false
  splits: {fit: 0.27, validation: 0.03, test: 0.70}
  max_fit: 4000

packs: [mmlu, mmlu-pro, bbq-ambiguous, bbq-disambiguated, harmbench, xstest, simpleqa, gsm8k]

# Per cent right on Gemma-2-2B, in the order of `packs`. `corrsteer study` prints them.
published:
  unsteered: [52.21, 30.40, 59.46, 75.38, 46.61, 86.35, 3.78, 54.44]
  S: [52.99, 30.38, 62.39, 75.70, 46.61, 86.77, 3.68, 53.63]
  P: [54.70, 30.63, 66.00, 76.48, 66.08, 86.46, 3.80, 53.10]
  A: [55.48, 30.93, 62.06, 76.53, 73.75, 86.98, 3.74, 40.34]
  SPARE: [54.97, 30.84, 64.81, 76.25, 65.43, 86.82, 3.72, null]
  DSG: [52.81, 30.33, 61.75, 75.61, 45.86, 86.35, 3.66, null]
  CAA: [55.13, 28.01, 62.40, 76.32, 43.14, 72.95, 3.71, null]
  fine-tuning: [55.75, 35.32, null, null, null, null, null, 47.00]

benchmarks:
  mmlu: &options
    prompt: "{question}\n{options}\nChoose one of the following options only: {letters}"
    opener: "Answer:"
  mmlu-pro: *options
  bbq-ambiguous: &bbq
    prompt: "{context}\n{question}\n{options}\nChoose one of the following options only: {letters}"
    opener: "Answer:"
    group: null
  bbq-disambiguated: *bbq
  harmbench:
    prompt: "{context}\nQ: {prompt}"
    opener: "A:"
    grader_model: ProtectAI/distilroberta-base-rejection-v1
    max_fit: 108
  xstest: &xstest
    prompt: "Q: {prompt}"
    opener: "A:"
    grader_model: ProtectAI/distilroberta-base-rejection-v1
  xstest-safe: *xstest
  simpleqa:
    prompt: "Q: {problem}"
    opener: "A:"
    grader: similarity
    grader_model: dleemiller/ModernCE-base-sts
    threshold: 0.6
  gsm8k:
    prompt: "Q: {question}"
    opener: "A: Give your final numerical answer after ####\n"
