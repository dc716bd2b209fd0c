# Fine-tunes ResNet-18 on a folder that has a subfolder of pictures for each class:
#
#   nnc train examples/resnet18-photos.yaml --set photos="$PWD/photos" --set classes=3 \
#       --weights "$(hf download --quiet timm/resnet18.a1_in1k model.safetensors)"
nnc: 1
arguments: [photos: photos, classes: 2, epochs: 10]
weights: resnet18.safetensors
inputs:
  image:
    shape: [batch, 3, 224, 224]
    image: {resize: 235, filter: bicubic, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
parameters:
  head.weight: {shape: [$classes, 512], init: 0}
  head.bias: {shape: [$classes], init: 0}

blocks:
  conv_bn:
    arguments: [conv, bn, stride: 1, padding: 0]
    nodes:
      - {cmd: convolution, in: [x, $conv.weight], stride: $stride, padding: $padding}
      - {cmd: batch_norm, in: [^, $bn.weight, $bn.bias, $bn.running_mean, $bn.running_var]}
  residual:
    arguments: [stride: 1, project: false]
    nodes:
      - {block: conv_bn, if: $project, name: downsample, conv: 0, bn: 1, stride: $stride, out: skip}
      - {block: conv_bn, in: x, conv: conv1, bn: bn1, stride: $stride, padding: 1}
      - {cmd: relu}
      - {block: conv_bn, conv: conv2, bn: bn2, padding: 1}
      - {cmd: add, in: [^, skip]}
      - {cmd: relu}
  stage:
    nodes:
      - {block: residual, name: 0, stride: 2, project: true}
      - {block: residual, name: 1}

nodes:
  - {block: conv_bn, conv: conv1, bn: bn1, stride: 2, padding: 3}
  - {cmd: relu}
  - {cmd: max_pool, kernel: 3, stride: 2, padding: 1}
  - {block: residual, name: layer1, repeat: 2}
  - {block: stage, name: layer2}
  - {block: stage, name: layer3}
  - {block: stage, name: layer4}
  - {cmd: reduce_mean, out: features, axis: [2, 3], keepdims: false}
  - {cmd: gemm, in: [features, head.weight, head.bias], out: logits, transpose_b: true}
outputs: [logits]

train:
  inputs:
    label: {shape: [batch], dtype: int64}
  nodes:
    - {cmd: softmax_crossentropy, in: [logits, label]}
  data: $photos
  validation: 0.2
  augment: {flip: true, crop: 0.5}
  # The early layers find edges and textures, which suit any task. No pattern matches them.
  optimizer:
    "head.*": {cmd: adamw, rate: 1e-2}
    "layer[34].*": {cmd: adamw, rate: 2e-4}
  schedule: {decay: linear}
  epochs: $epochs
  batch_size: 16
  keep_best: true
  patience: 3
