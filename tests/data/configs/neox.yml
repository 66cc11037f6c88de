optimizer:
  type: Adam
  params:
    lr: 1e-3
min_lr: 0.0001
train-iters: 40
lr_decay_style: cosine
warmup: 0.1
