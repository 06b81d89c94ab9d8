format_version: 2
model:
  name: hybrid-capsnet
  primary_types: 4
  primary_dim: 8
  primary_kernel: 1
  primary_stride: 1
  layers: []
  class_dim: 4
frontend:
  name: conv3d
  filters:
  - 4
  - 8
  band_kernel:
  - 5
  - 3
  band_stride:
  - 2
  - 2
  spatial_kernel:
  - 3
  - 1
  channels: 8
  kernel_size: 1
  activation: relu
  leak: 0.5
  scales: 3
routing:
  name: dynamic
  iterations: 3
  leaky: false
  bias: false
  detach: false
squash:
  name: standard
decoder:
  name: none
loss:
  name: margin
  upper: 0.9
  lower: 0.1
  absent_weight: 0.5
  squared: true
data:
  labels: null
  cube_key: null
  labels_key: null
  axes: null
  drop_bands: null
  index_base: null
  labels_crs: null
  source: scene.h5
  directory: null
  split: random:40%
  validation: 25%
  buffer: null
  image_size: null
train:
  seed: 0
  epochs: 4
  batch_size: 128
  learning_rate: 0.01
  weight_decay: 0.05
  schedule: one-cycle
  warmup: 0.15
  decay: 0.9
  clip: 0.0
  average: 0.9
  reconstruction_weight: 0.0005
  patience: 0
  device: auto
  backend: auto
  precision: fp32
  compile: false
  tensorboard: false
preprocess:
  window: 3
  reduction: mnf+pca
  components: 6
  smoothing:
  - 1
  - 2
  - 4
  - 2
  - 1
  edge_scale: 1.0
  scales:
  - 0
  - 2
  texture: 8
  detail: 2
  inductive: false
augment:
  flips: true
  paste: 0.0
  noise: 0.1
  balance: 0.5
  unlabelled: 0.7
  min_epoch: 256
  max_epoch: 25600
providers:
  model:
    name: hybrid-capsnet
    distribution: capsule-zoo
    version: 0.1.0
    default: true
  frontend:
    name: conv3d
    distribution: capsule-zoo
    version: 0.1.0
    default: true
  routing:
    name: dynamic
    distribution: capsule-zoo
    version: 0.1.0
    default: true
  squash:
    name: standard
    distribution: capsule-zoo
    version: 0.1.0
    default: true
  decoder:
    name: none
    distribution: capsule-zoo
    version: 0.1.0
    default: true
  loss:
    name: margin
    distribution: capsule-zoo
    version: 0.1.0
    default: true
versions:
  capsule-zoo: 0.1.0
  torch: 2.14.1
command: capsule-zoo train --data scene.h5 --split random:40% --validation 25% --epochs 4 --set model.primary_types=4 --set model.class_dim=4 --set frontend.channels=8 --set preprocess.components=6 --set preprocess.detail=2 --set augment.min_epoch=256 --set train.average=0.9
chosen:
  taught_pixels: 141
  scale_reaches:
  - 0
  - 3
  - 10
  scale_weights:
  - 0.7
  - 0.18
  - 0.12
