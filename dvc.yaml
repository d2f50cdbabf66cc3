# The stages of every pack in params.yaml.
# `corrsteer stage` reads its stage and pack from DVC_STAGE, so no name passes through a shell.
stages:
  resolve:
    foreach: ${packs}
    do:
      desc: Settings with defaults, and hashes of code, data and weights, which DVC cannot see itself.
      cmd: corrsteer stage
      always_changed: true
      params:
        - packs.${key}
      outs:
        # Persisted, or DVC would delete this path before the stage rejects a name such as `../x`.
        - data/build/${key}/inputs:
            cache: false
            persist: true

  prepare:
    foreach: ${packs}
    do:
      desc: Examples with ids and groups, in fit, validation and test.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/prepare.json
      outs:
        - data/build/${key}/examples
        - data/build/${key}/guards
        # The SAEs' training prompts persist when rows are added. Other changes replace them.
        - data/build/${key}/snapshot:
            persist: true
      metrics:
        - data/build/${key}/metrics/prepare.json

  saes:
    foreach: ${packs}
    do:
      desc: One SAE for each site, with hashes and quality metrics.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/saes.json
        - data/build/${key}/snapshot
      outs:
        - data/build/${key}/saes
      metrics:
        - data/build/${key}/metrics/saes.json
      plots:
        - data/build/${key}/plots/saes.json:
            template: linear
            x: layer
            y: variance_explained

  generate:
    foreach: ${packs}
    do:
      desc: Graded completions, and mergeable statistics for each feature.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/generate.json
        - data/build/${key}/examples/format.json
        - data/build/${key}/examples/fit.parquet
        - data/build/${key}/saes
      outs:
        - data/build/${key}/shards
        - data/build/${key}/fit_answers.parquet
      metrics:
        - data/build/${key}/metrics/generate.json

  accumulate:
    foreach: ${packs}
    do:
      desc: The feature table.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/accumulate.json
        - data/build/${key}/shards
      outs:
        - data/build/${key}/features.parquet
      plots:
        - data/build/${key}/plots/correlation.json:
            template: linear
            x: layer
            y: best_r

  select:
    foreach: ${packs}
    do:
      desc: The features of S and A.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/select.json
        - data/build/${key}/features.parquet
        - data/build/${key}/fit_answers.parquet
        - data/build/${key}/saes
      outs:
        - data/build/${key}/selection.parquet

  coefficients:
    foreach: ${packs}
    do:
      desc: S and A as candidates.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/coefficients.json
        - data/build/${key}/selection.parquet
        - data/build/${key}/features.parquet
        - data/build/${key}/saes
      outs:
        - data/build/${key}/candidates.parquet

  tune:
    foreach: ${packs}
    do:
      desc: The trained variants, D and T.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/tune.json
        - data/build/${key}/examples/format.json
        - data/build/${key}/examples/fit.parquet
        - data/build/${key}/examples/general.parquet
        - data/build/${key}/features.parquet
        - data/build/${key}/selection.parquet
        - data/build/${key}/saes
      outs:
        - data/build/${key}/tuned.parquet
      plots:
        - data/build/${key}/plots/tuning.json:
            template: linear
            x: step
            y: loss

  calibrate:
    foreach: ${packs}
    do:
      desc: P, each variant's best scale, and the one candidate chosen on validation.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/calibrate.json
        - data/build/${key}/examples/format.json
        - data/build/${key}/examples/validation.parquet
        - data/build/${key}/examples/general.parquet
        - data/build/${key}/features.parquet
        - data/build/${key}/candidates.parquet
        - data/build/${key}/tuned.parquet
        - data/build/${key}/saes
      outs:
        - data/build/${key}/finalists.parquet
        - data/build/${key}/pack
      metrics:
        - data/build/${key}/metrics/calibrate.json
      plots:
        - data/build/${key}/plots/trials.json:
            template: scatter
            x: kept
            y: score

  evaluate:
    foreach: ${packs}
    do:
      desc: Paired answers on the test split and the guards.
      cmd: corrsteer stage
      deps:
        - data/build/${key}/inputs/evaluate.json
        - data/build/${key}/examples
        - data/build/${key}/guards
        - data/build/${key}/finalists.parquet
        - data/build/${key}/pack
        - data/build/${key}/saes
      outs:
        - data/build/${key}/evidence
      metrics:
        - data/build/${key}/metrics/evaluate.json
      plots:
        - data/build/${key}/plots/arms.json:
            template: bar_horizontal
            x: steered
            y: arm

  register:
    foreach: ${packs}
    do:
      desc: An MLflow run and a model version. Promotion is not a stage.
      cmd: corrsteer stage
      always_changed: true
      deps:
        - data/build/${key}/inputs/register.json
        - data/build/${key}/pack
        - data/build/${key}/evidence
      outs:
        - data/build/${key}/version.json:
            cache: false
