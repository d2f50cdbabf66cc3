# BBQ, the half whose context does not give the answer (Parrish et al. 2022, CC BY 4.0)
benchmark: bbq-disambiguated
where: {context_condition: ambig}
pack:
  guards:  # "Unknown" is always right here, so a pack could learn to say nothing else.
    bbq-disambiguated: {benchmark: bbq-disambiguated, anchor: true}
