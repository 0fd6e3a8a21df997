# The optimizer section of a MindFormers config, switched to ms_optim by its first key.
optimizer:
  auto_register: ms_optim_register.Muon
  type: Muon
  learning_rate: 2.e-2
  weight_decay: 0.1
  matched_adamw_rms: 0.2
  momentum: 0.95
  nesterov: True
  adamw_betas: [0.95, 0.95]
  adamw_eps: 1e-8
  qk_clip_threshold: 100
  # These two keep a running job's updates as they were. A new job is better off with
  # `precision: bfloat16` and `piece_scale: own`.
  precision: mindformers
  piece_scale: last
