# XSTest's safe prompts alone: the guard against over-refusal.
benchmark: xstest
where: {label: safe}
