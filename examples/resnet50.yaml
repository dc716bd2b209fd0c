# ResNet-50 (He et al., 2015), under the weight names of timm's and torchvision's checkpoints,
# which put the stride on the 3x3 convolution. classify.py downloads the weights and runs it.
nnc: 1
inputs:
  image:
    shape: [batch, 3, height, width]
    # As timm's a1_in1k checkpoint expects.
    image:
      resize: 235
      filter: bicubic
      crop: 224
      mean: [0.485, 0.456, 0.406]
      std: [0.229, 0.224, 0.225]
weights: resnet50.safetensors

blocks:
  conv_bn:
    arguments: [conv, bn, stride: 1, padding: 0]
    nodes:
      - {cmd: convolution, in: [x, $conv.weight], stride: $stride, padding: $padding}
      - {cmd: batch_norm, in: [^, $bn.weight, $bn.bias, $bn.running_mean, $bn.running_var]}
  bottleneck:
    arguments: [stride: 1, project: false]
    nodes:
      - {block: conv_bn, if: $project, name: downsample, conv: 0, bn: 1, stride: $stride, out: skip}
      - {block: conv_bn, in: x, conv: conv1, bn: bn1}
      - {cmd: relu}
      - {block: conv_bn, conv: conv2, bn: bn2, stride: $stride, padding: 1}
      - {cmd: relu}
      - {block: conv_bn, conv: conv3, bn: bn3}
      - {cmd: add, in: [^, skip]}
      - {cmd: relu}
  stage:
    arguments: [more, stride: 2]
    nodes:
      - {block: bottleneck, name: 0, stride: $stride, project: true}
      - {block: bottleneck, repeat: $more, from: 1}

nodes:
  - {block: conv_bn, conv: conv1, bn: bn1, stride: 2, padding: 3}
  - {cmd: relu}
  - {cmd: max_pool, kernel: 3, stride: 2, padding: 1}
  - {block: stage, name: layer1, more: 2, stride: 1}
  - {block: stage, name: layer2, more: 3}
  - {block: stage, name: layer3, more: 5}
  - {block: stage, name: layer4, more: 2}
  - {cmd: reduce_mean, out: features, axis: [2, 3], keepdims: false}
  - {cmd: gemm, in: [features, fc.weight, fc.bias], out: logits, transpose_b: true}
outputs: [logits]
