training:
  learning_rate: 0.001
  schedule: Cosine
  epochs: 2
  warmup_epochs: 0.2
  min_learning_rate_ratio: 0.1
  grad_accumulation: 1
  differential_learning_rate: 1.0e-05
  differential_learning_rate_layers: []
