nnc: 1
weights: graph.safetensors
inputs:
  x: {shape: [n, 3, h, 5], dtype: float64}
parameters:
  w0: {shape: [1, 1, 1], dtype: float64}
  w1: {shape: [1, 1, 5], dtype: float64}
  w2: {shape: [2], dtype: float64}
  w3: {shape: [3, 4, 5], dtype: float64}
  w4: {shape: [4], dtype: float64}
  w5: {shape: [1, 4, 1], dtype: float64}
  add.in0: {shape: [1], dtype: float64}
  mul.in0: {shape: [1], dtype: float64}
  scalar_mul.in0: {shape: [], dtype: float64}
  ewexp.in0: {shape: [], dtype: float64}
  ewsqrt.in0: {shape: [], dtype: float64}
  ewlog.in0: {shape: [], dtype: float64}
  clamp.in0: {shape: [], dtype: float64}
  cmul.in0: {shape: [3, 6], dtype: float64}
  ewsum.in0: {shape: [3, 6], dtype: float64}
  ewprod.in0: {shape: [3, 6], dtype: float64}
  ewdiv.in0: {shape: [3, 6], dtype: float64}
  min.in0: {shape: [3, 6], dtype: float64}
  max.in0: {shape: [3, 6], dtype: float64}
  masked_fill.in0: {shape: [19], dtype: float64}
  relu.in0: {shape: [], dtype: float64}
  tanh.in0: {shape: [], dtype: float64}
  leaky_relu.in0: {shape: [21], dtype: float64}
  sigmoid.in0: {shape: [], dtype: float64}
  swish.in0: {shape: [], dtype: float64}
  gelu.in0: {shape: [67], dtype: float64}
  scaled_dot_product_attention.in0: {shape: [2, 2, 1, 4], dtype: float64}
  data_transfer.in0: {shape: [], dtype: float64}
  comm_allreduce.in0: {shape: [2, 3], dtype: float64}
  comm_reduce.in0: {shape: [2, 3], dtype: float64}
  comm_broadcast.in0: {shape: [2, 3], dtype: float64}
  convolution.in0: {shape: [2, 6, 7, 2], dtype: float64}
  convolution_transpose.in0: {shape: [2, 6, 7, 2], dtype: float64}
  nms.in0: {shape: [9, 4], dtype: float64}
  histogram.in0: {shape: [3, 2, 5], dtype: float64}
  mse.in0: {shape: [3, 7], dtype: float64}
  smooth_l1.in0: {shape: [3, 7], dtype: float64}
  binary_crossentropy.in0: {shape: [3, 7], dtype: float64}
  sigmoid_binary_crossentropy.in0: {shape: [3, 7], dtype: float64}
  categorical_crossentropy.in0: {shape: [6, 5], dtype: float64}
  softmax_crossentropy.in0: {shape: [6, 5], dtype: float64}
  gemm.in0: {shape: [4, 3], dtype: float64}
  index_select.in0: {shape: [2, 4, 3], dtype: float64}
  transpose.in0: {shape: [5], dtype: float64}
  format_transform.in0: {shape: [2, 3, 4], dtype: float64}
  pad.in0: {shape: [3, 4], dtype: float64}
  softmax.in0: {shape: [3, 4, 5], dtype: float64}
  batch_norm.in0: {shape: [4, 2, 3], dtype: float64}
  layer_norm.in0: {shape: [2, 5, 7], dtype: float64}
  rmsnorm.in0: {shape: [2, 5, 7], dtype: float64}
  group_norm.in0: {shape: [2, 3, 33], dtype: float64}
  sgd.in0: {shape: [3, 7], dtype: float64}
  adam.in0: {shape: [3, 7], dtype: float64}
  adamw.in0: {shape: [3, 7], dtype: float64}
  lamb.in0: {shape: [3, 7], dtype: float64}
  rmsprop.in0: {shape: [3, 7], dtype: float64}
  max_pool.in0: {shape: [1, 6, 5, 2], dtype: float64}
  average_pool.in0: {shape: [1, 6, 5, 2], dtype: float64}
  dropout.in0: {shape: [3, 7], dtype: float64}
  lstm.in0: {shape: [2, 2, 2], dtype: float64}
  reduce_sum.in0: {shape: [7], dtype: float64}
  reduce_mean.in0: {shape: [7], dtype: float64}
  reduce_norm1.in0: {shape: [7], dtype: float64}
  reduce_norm2.in0: {shape: [7], dtype: float64}
  reduce_prod.in0: {shape: [7], dtype: float64}
  reduce_isnan.in0: {shape: [7], dtype: float64}
  reduce_var.in0: {shape: [7], dtype: float64}
  reduce_std.in0: {shape: [7], dtype: float64}
  reduce_max.in0: {shape: [7], dtype: float64}
  reduce_min.in0: {shape: [7], dtype: float64}
  argmax.in0: {shape: [7], dtype: float64}
  argmin.in0: {shape: [7], dtype: float64}
  upsample.in0: {shape: [1, 3, 5, 2], dtype: float64}
  roi_align.in0: {shape: [2, 5, 7, 2], dtype: float64}
  strided_copy.in0: {shape: [3, 4], dtype: float64}
  float16.large: {shape: [3], dtype: float16}
  bfloat16.large: {shape: [3], dtype: bfloat16}
  float32.large: {shape: [3]}
  float64.large: {shape: [3], dtype: float64}
  int8.large: {shape: [3], dtype: int8}
  uint8.large: {shape: [3], dtype: uint8}
  int32.large: {shape: [3], dtype: int32}
  int64.large: {shape: [3], dtype: int64}
  bool.large: {shape: [3], dtype: bool}
constants:
  mean12: {data: [-0.062009728068157195, 0.04476424660853829, -1.1586091084503125, 0.09580738308124168], dtype: float64}
  var12: {data: [1.1542775631122613, 1.1082668501042274, 1.6062093595484566, 1.9561019434336864], dtype: float64}
  zero: {data: 0.0, dtype: float64}
  c20: {data: [[-0.11062708267100607, -0.10553027013519138, -0.17633160692770802, 0.49362337640068304], [0.8627943947047191, -0.2083235089919046, 0.3494433515813759, 0.4704655564634678]], dtype: float64}
  c24: {shape: [2, 3, 4, 5], dtype: float64}
  c28: {shape: [60, 2], dtype: float64}
  add.in1: {data: [0.08893444045530784], dtype: float64}
  mul.in1: {data: [1.1557949246199757], dtype: float64}
  cmul.in1: {shape: [3, 6], dtype: float64}
  ewsum.in1: {shape: [3, 6], dtype: float64}
  ewprod.in1: {shape: [3, 6], dtype: float64}
  ewdiv.in1: {shape: [3, 6], dtype: float64}
  min.in1: {shape: [3, 6], dtype: float64}
  max.in1: {shape: [3, 6], dtype: float64}
  masked_fill.in1: {shape: [19], dtype: int64}
  scaled_dot_product_attention.in1: {shape: [2, 1, 6, 4], dtype: float64}
  scaled_dot_product_attention.in2: {shape: [2, 1, 6, 3], dtype: float64}
  scaled_dot_product_attention.in3: {data: [[[[false, false, false, true, false, true]]], [[[false, true, false, false, true, false]]]], dtype: bool}
  convolution.in1: {shape: [3, 2, 3, 2], dtype: float64}
  convolution_transpose.in1: {shape: [2, 2, 3, 3], dtype: float64}
  nms.in1: {data: [0.15632598197702802, 0.4098337032170369, -0.09106146986550584, -0.4754832575933819, 1.11269203152143, -1.062802769731658, 0.9775881935740494, 0.7971285804081137, -1.2398373352238183], dtype: float64}
  mse.in1: {shape: [3, 7], dtype: float64}
  smooth_l1.in1: {shape: [3, 7], dtype: float64}
  binary_crossentropy.in1: {shape: [3, 7], dtype: float64}
  sigmoid_binary_crossentropy.in1: {shape: [3, 7], dtype: float64}
  categorical_crossentropy.in1: {data: [3, 1, 0, 1, 1, 1], dtype: int64}
  softmax_crossentropy.in1: {data: [4, 4, 4, 1, 4, 1], dtype: int64}
  gemm.in1: {shape: [5, 4], dtype: float64}
  gemm.in2: {data: [[-0.9859157870398051, -0.5906406228791713, -0.05352015718574372, -1.1776479448560466, -0.6549814992724406], [-1.03329808137245, -1.2149386450309934, 1.3825187823848342, -2.1280154065512766, 0.4577375978299883], [0.24581323908540373, 0.9602068047989183, -0.2223081494068684, 0.2370011551545235, -1.5090029881549198]], dtype: float64}
  index_select.in1: {data: [[-3, 1, -2], [1, 0, 2]], dtype: int32}
  batch_norm.in2: {data: [0.06320938615430244, -1.6309575714518987, 0.6084111804740102], dtype: float64}
  batch_norm.in3: {data: [0.16001441538044783, -2.440823371051005, -1.275922767694709], dtype: float64}
  batch_norm.in4: {data: [1.3143627288755315, 1.6654446179791527, 1.6637349187976083], dtype: float64}
  sgd.in1: {shape: [3, 7], dtype: float64}
  sgd.in2: {shape: [3, 7], dtype: float64}
  adam.in1: {shape: [3, 7], dtype: float64}
  adam.in2: {shape: [3, 7], dtype: float64}
  adam.in3: {shape: [3, 7], dtype: float64}
  adamw.in1: {shape: [3, 7], dtype: float64}
  adamw.in2: {shape: [3, 7], dtype: float64}
  adamw.in3: {shape: [3, 7], dtype: float64}
  lamb.in1: {shape: [3, 7], dtype: float64}
  lamb.in2: {shape: [3, 7], dtype: float64}
  lamb.in3: {shape: [3, 7], dtype: float64}
  rmsprop.in1: {shape: [3, 7], dtype: float64}
  rmsprop.in2: {shape: [3, 7], dtype: float64}
  rmsprop.in3: {shape: [3, 7], dtype: float64}
  lstm.in3: {data: [1, 2], dtype: int64}
  lstm.in4: {data: [[0.03573916508303815, -0.16368180914348357], [-0.4253383338495182, -0.5271603603458055], [-0.10418935634602654, 0.31685843839202593], [1.9831941220562965, -1.25802527062311], [-0.07754661186018844, -0.3226749759342663], [-0.1628358461008055, 0.5542593400149873], [0.08911235620325153, -0.881799328483165], [-0.08883633697737249, -0.040115990132990005]], dtype: float64}
  lstm.in5: {data: [[-1.2317847805528128, 0.654615229347951], [0.46365874355310494, -0.11247136807544608], [1.07126307595764, 0.48952519822769375], [-0.8437267334032295, 0.8550120736987664], [0.045634456582169844, 0.06331614844257528], [-0.1315727251554555, -1.2909736590942544], [-0.5558594609053327, -2.136881061713924], [-0.6710430303991622, -0.4881612076989822]], dtype: float64}
  lstm.in6: {data: [[-1.039873654098091, 0.19823493705435719], [0.4313927422286833, -1.4979427663297373], [0.1129353330011691, 1.0483778111724464], [-0.7785919881060834, 0.06862642592467337], [-1.055577863153085, 0.5456237657661601], [-0.40623457923364836, 0.3689711814120437], [0.3339556630495369, -0.3455479489425101], [-0.3587738892940363, -0.2946897286590153]], dtype: float64}
  lstm.in7: {data: [[-0.0888158733962139, -0.45396334297454977], [-0.4041649420589931, -0.012965860162196634], [-0.8319333126111067, -0.5582550146997579], [-0.5002146528726493, 1.5776777656944163], [0.4022036030643468, -0.23901230418403968], [0.42661483148836515, -0.3788520551324972], [0.23794809078179172, -0.44547886925765195], [0.011417880820195243, -0.011976957645563382]], dtype: float64}
  roi_align.in1: {shape: [4, 5], dtype: float64}
  float16.small: {data: [0.0, 1.0, 1.0], dtype: float16}
  bfloat16.small: {data: [0.0, 1.0, 1.0], dtype: bfloat16}
  float32.small: {data: [0.0, 1.0, 1.0], dtype: float32}
  float64.small: {data: [0.0, 1.0, 1.0], dtype: float64}
  int8.small: {data: [0, 1, 1], dtype: int8}
  uint8.small: {data: [0, 1, 1], dtype: uint8}
  int32.small: {data: [0, 1, 1], dtype: int32}
  int64.small: {data: [0, 1, 1], dtype: int64}
  bool.small: {data: [false, true, true], dtype: bool}
nodes:
- {view: permute, in: x, out: permute#1, axes: [-3, -2, -1, -4]}
- {cmd: add, in: [permute#1, w0], out: add#2}
- {cmd: add, in: [w1, x], out: add#3, alpha: 0.5}
- {view: slice, in: add#2, out: slice#4, index: '-1, :, -2:, -1'}
- {cmd: mul, in: [slice#4, slice#4], out: mul#5}
- {cmd: add, in: [x, add#3], out: add#6, alpha: 0.5}
- {view: permute, in: mul#5, out: permute#7, axes: [-1, -2]}
- {cmd: batch_norm, in: [permute#7, w4, w4, mean12, var12], out: batch_norm#8, training: false, epsilon: 0.1}
- {cmd: add, in: [add#3, add#6], out: add#9, alpha: 0.5}
- {view: reshape, in: permute#1, out: reshape#10, shape: [-1, n]}
- {cmd: mul, in: [batch_norm#8, c20], out: mul#11}
- {cmd: reduce_sum, in: mul#11, out: reduce_sum#12, keepdims: false}
- {cmd: add, in: [zero, reduce_sum#12], out: add#13}
- {cmd: mul, in: [add#9, c24], out: mul#14}
- {cmd: reduce_sum, in: mul#14, out: reduce_sum#15, keepdims: false}
- {cmd: add, in: [add#13, reduce_sum#15], out: add#16}
- {cmd: mul, in: [reshape#10, c28], out: mul#17}
- {cmd: reduce_sum, in: mul#17, out: reduce_sum#18, keepdims: false}
- {cmd: add, in: [add#16, reduce_sum#18], out: add#19}
- {cmd: set, in: [], out: {name: dadd#19#20, shape: [], dtype: float64}, value: 1}
- {cmd: reduce_sum, backward: true, in: dadd#19#20, out: {name: dmul#17#21, shape: [60, 2], dtype: float64}, keepdims: false}
- {cmd: mul, backward: true, in: [dmul#17#21, reshape#10, c28], out: dreshape#10#22}
- {cmd: reduce_sum, backward: true, in: dadd#19#20, out: {name: dmul#14#23, shape: [2, 3, 4, 5], dtype: float64}, keepdims: false}
- {cmd: mul, backward: true, in: [dmul#14#23, add#9, c24], out: dadd#9#24}
- {cmd: reduce_sum, backward: true, in: dadd#19#20, out: {name: dmul#11#25, shape: [2, 4], dtype: float64}, keepdims: false}
- {cmd: mul, backward: true, in: [dmul#11#25, batch_norm#8, c20], out: dbatch_norm#8#26}
- {view: reshape, in: dreshape#10#22, out: dpermute#1#27, shape: [3, h, 5, n]}
- {cmd: add, backward: true, in: dadd#9#24, out: {name: dadd#3#28, shape: [n, 3, h, 5], dtype: float64}, alpha: 0.5}
- {cmd: batch_norm, backward: true, in: [dbatch_norm#8#26, null, null, permute#7, w4, null, mean12, var12], out: [{name: dpermute#7#29, shape: [2, h], dtype: float64}, {name: dw4#30, shape: [4], dtype: float64}, {name: dw4#31, shape: [4], dtype: float64}], training: false, epsilon: 0.1}
- {cmd: add, in: [dw4#30, dw4#31], out: dw4#32}
- {view: permute, in: dpermute#7#29, out: dmul#5#33, axes: [1, 0]}
- {cmd: add, in: [dadd#3#28, dadd#9#24], out: dadd#3#34}
- {cmd: add, backward: true, in: dadd#9#24, out: {name: dx#35, shape: [n, 3, h, 5], dtype: float64}, alpha: 0.5}
- {cmd: mul, backward: true, in: [dmul#5#33, slice#4, slice#4], out: [dslice#4#36, dslice#4#37]}
- {cmd: add, in: [dslice#4#36, dslice#4#37], out: dslice#4#38}
- {cmd: strided_copy, backward: true, in: dslice#4#38, out: {name: dadd#2#39, shape: [3, h, 5, n], dtype: float64}, shape: [h, 2], strides: [5*n, n], offset: 10*h*n + 4*n - 1}
- {cmd: add, in: [dx#35, dadd#3#34], out: dx#40}
- {cmd: add, backward: true, in: dadd#3#34, out: {name: dw1#41, shape: [1, 1, 5], dtype: float64}, alpha: 0.5}
- {cmd: add, in: [dpermute#1#27, dadd#2#39], out: dpermute#1#42}
- {cmd: add, backward: true, in: dadd#2#39, out: [null, {name: dw0#43, shape: [1, 1, 1], dtype: float64}]}
- {view: permute, in: dpermute#1#42, out: dx#44, axes: [3, 0, 1, 2]}
- {cmd: add, in: [dx#40, dx#44], out: dx#45}
- {cmd: set, in: [], out: {name: dw2#46, shape: [2], dtype: float64}}
- {cmd: set, in: [], out: {name: dw3#47, shape: [3, 4, 5], dtype: float64}}
- {cmd: set, in: [], out: {name: dw5#48, shape: [1, 4, 1], dtype: float64}}
- {view: permute, in: x, out: permute#49, axes: [0, 2, 1, 3]}
- {view: slice, in: permute#49, out: slice#50, index: '..., 1:, None, ::-2'}
- {view: reshape, in: slice#50, out: reshape#51, shape: [n, -1]}
- {view: strided, in: reshape#51, out: view#52, shape: [2, 2], offset: 1, strides: [3, 1]}
- {cmd: add, in: [add.in0, add.in1], out: add.out0, alpha: 3, beta: -2}
- {cmd: mul, in: [mul.in0, mul.in1], out: mul.out0, alpha: -3}
- {cmd: scalar_mul, in: scalar_mul.in0, out: scalar_mul.out0, alpha: -3}
- {cmd: ewexp, in: ewexp.in0, out: ewexp.out0}
- {cmd: ewsqrt, in: ewsqrt.in0, out: ewsqrt.out0}
- {cmd: ewlog, in: ewlog.in0, out: ewlog.out0}
- {cmd: clamp, in: clamp.in0, out: clamp.out0, min: 0, max: 1}
- {cmd: cmul, in: [cmul.in0, cmul.in1], out: cmul.out0}
- {cmd: ewsum, in: [ewsum.in0, ewsum.in1], out: ewsum.out0}
- {cmd: ewprod, in: [ewprod.in0, ewprod.in1], out: ewprod.out0}
- {cmd: ewdiv, in: [ewdiv.in0, ewdiv.in1], out: ewdiv.out0}
- {cmd: min, in: [min.in0, min.in1], out: min.out0}
- {cmd: max, in: [max.in0, max.in1], out: max.out0}
- {cmd: masked_fill, in: [masked_fill.in0, masked_fill.in1], out: masked_fill.out0, value: 1, equals: -1}
- {cmd: relu, in: relu.in0, out: relu.out0}
- {cmd: tanh, in: tanh.in0, out: tanh.out0}
- {cmd: leaky_relu, in: leaky_relu.in0, out: leaky_relu.out0, negative_slope: 2.5}
- {cmd: sigmoid, in: sigmoid.in0, out: sigmoid.out0}
- {cmd: swish, in: swish.in0, out: swish.out0}
- {cmd: gelu, in: gelu.in0, out: gelu.out0, approximate: tanh}
- {cmd: scaled_dot_product_attention, in: [scaled_dot_product_attention.in0, scaled_dot_product_attention.in1, scaled_dot_product_attention.in2, scaled_dot_product_attention.in3], out: scaled_dot_product_attention.out0, is_causal: true, causal_align: bottom_right}
- {cmd: data_transfer, in: data_transfer.in0, out: data_transfer.out0}
- {cmd: comm_allreduce, in: comm_allreduce.in0, out: comm_allreduce.out0}
- {cmd: comm_reduce, in: comm_reduce.in0, out: comm_reduce.out0}
- {cmd: comm_broadcast, in: comm_broadcast.in0, out: comm_broadcast.out0}
- {cmd: convolution, in: [convolution.in0, convolution.in1], out: convolution.out0, stride: [3, 2], padding: [1, [0, 2]], dilation: [2, 2], layout: nhwc}
- {cmd: convolution_transpose, in: [convolution_transpose.in0, convolution_transpose.in1], out: convolution_transpose.out0, stride: [3, 2], padding: [1, [0, 2]], dilation: [2, 2], layout: nhwc}
- {cmd: nms, in: [nms.in0, nms.in1], out: [nms.out0, nms.out1, nms.out2], iou_threshold: 0.3}
- {cmd: histogram, in: histogram.in0, out: [histogram.out0, histogram.out1], mode: log, min: 0.05, max: 1.5, rate: 2}
- {cmd: mse, in: [mse.in0, mse.in1], out: mse.out0, reduction: sum}
- {cmd: smooth_l1, in: [smooth_l1.in0, smooth_l1.in1], out: smooth_l1.out0, beta: 0.3, reduction: sum}
- {cmd: binary_crossentropy, in: [binary_crossentropy.in0, binary_crossentropy.in1], out: binary_crossentropy.out0, pos_weight: 2.5, reduction: sum}
- {cmd: sigmoid_binary_crossentropy, in: [sigmoid_binary_crossentropy.in0, sigmoid_binary_crossentropy.in1], out: [sigmoid_binary_crossentropy.out0, sigmoid_binary_crossentropy.out1], pos_weight: 2.5, reduction: sum}
- {cmd: categorical_crossentropy, in: [categorical_crossentropy.in0, categorical_crossentropy.in1], out: categorical_crossentropy.out0, label_smoothing: 0.2, ignore_index: 1, reduction: sum}
- {cmd: softmax_crossentropy, in: [softmax_crossentropy.in0, softmax_crossentropy.in1], out: [softmax_crossentropy.out0, softmax_crossentropy.out1], label_smoothing: 0.2, ignore_index: 1, reduction: sum}
- {cmd: gemm, in: [gemm.in0, gemm.in1, gemm.in2], out: gemm.out0, transpose_a: true, transpose_b: true}
- {cmd: index_select, in: [index_select.in0, index_select.in1], out: index_select.out0, axis: 1}
- {cmd: set, in: [], out: {name: set.out0, shape: [1], dtype: float64}, value: 1}
- {cmd: transpose, in: transpose.in0, out: transpose.out0, axis_a: 0, axis_b: 0}
- {cmd: format_transform, in: format_transform.in0, out: format_transform.out0, source: nhwc, target: chwn}
- {cmd: pad, in: pad.in0, out: pad.out0, padding: [[1, 0], [2, 3]], value: 7}
- {cmd: softmax, in: softmax.in0, out: softmax.out0, axis: 0}
- {cmd: batch_norm, in: [batch_norm.in0, null, batch_norm.in2, batch_norm.in3, batch_norm.in4], out: [batch_norm.out0, batch_norm.out1, batch_norm.out2], training: false, axis: -1, epsilon: 0.1}
- {cmd: layer_norm, in: layer_norm.in0, out: layer_norm.out0, axis: [2, 1], epsilon: 0.1}
- {cmd: rmsnorm, in: rmsnorm.in0, out: rmsnorm.out0, axis: [2, 1], epsilon: 0.1}
- {cmd: group_norm, in: group_norm.in0, out: group_norm.out0, groups: 3, epsilon: 0.1}
- {cmd: sgd, in: [sgd.in0, sgd.in1, sgd.in2], out: [sgd.out0, sgd.out1], rate: 0.3, scale: 2, decay: 0.1, momentum: 0.8, nesterov: true}
- {cmd: adam, in: [adam.in0, adam.in1, adam.in2, adam.in3], out: [adam.out0, adam.out1, adam.out2], step: 7, rate: 0.3, scale: -0.5, decay: 0.2, beta1: 0.5, beta2: 0.75, epsilon: 0.1}
- {cmd: adamw, in: [adamw.in0, adamw.in1, adamw.in2, adamw.in3], out: [adamw.out0, adamw.out1, adamw.out2], step: 7, rate: 0.3, scale: -0.5, decay: 0.2, beta1: 0.5, beta2: 0.75, epsilon: 0.1}
- {cmd: lamb, in: [lamb.in0, lamb.in1, lamb.in2, lamb.in3], out: [lamb.out0, lamb.out1, lamb.out2], step: 7, rate: 0.3, scale: -0.5, decay: 0.2, beta1: 0.5, beta2: 0.75, epsilon: 0.1}
- {cmd: rmsprop, in: [rmsprop.in0, rmsprop.in1, rmsprop.in2, rmsprop.in3], out: [rmsprop.out0, rmsprop.out1, rmsprop.out2], rate: 0.3, scale: -0.5, decay: 0.2, alpha: 0.5, momentum: 0.9, epsilon: 0.1}
- {cmd: max_pool, in: max_pool.in0, out: max_pool.out0, kernel: [3, 2], stride: 2, padding: 1, ceil_mode: true, layout: nhwc}
- {cmd: average_pool, in: average_pool.in0, out: average_pool.out0, kernel: [3, 2], stride: 2, padding: 1, ceil_mode: true, count_include_pad: false, layout: nhwc}
- {cmd: random_uniform, in: [], out: {name: random_uniform.out0, shape: [1], dtype: float64}, low: -3, high: 0.1, seed: -1}
- {cmd: random_normal, in: [], out: {name: random_normal.out0, shape: [1], dtype: float64}, mean: -3, std: 0.1, seed: 1099511627776}
- {cmd: dropout, in: dropout.in0, out: [dropout.out0, dropout.out1], p: 0.01, training: true, entirety: true, seed: 2}
- {cmd: lstm, in: [lstm.in0, null, null, lstm.in3, lstm.in4, lstm.in5, lstm.in6, lstm.in7], out: [lstm.out0, null, null], bias: false, batch_first: true, bidirectional: true}
- {cmd: reduce_sum, in: reduce_sum.in0, out: reduce_sum.out0, axis: 0, keepdims: false}
- {cmd: reduce_mean, in: reduce_mean.in0, out: reduce_mean.out0, axis: 0, keepdims: false}
- {cmd: reduce_norm1, in: reduce_norm1.in0, out: reduce_norm1.out0, axis: 0, keepdims: false}
- {cmd: reduce_norm2, in: reduce_norm2.in0, out: reduce_norm2.out0, axis: 0, keepdims: false}
- {cmd: reduce_prod, in: reduce_prod.in0, out: reduce_prod.out0, axis: 0, keepdims: false}
- {cmd: reduce_isnan, in: reduce_isnan.in0, out: reduce_isnan.out0, axis: 0, keepdims: false}
- {cmd: reduce_var, in: reduce_var.in0, out: reduce_var.out0, axis: 0, keepdims: false}
- {cmd: reduce_std, in: reduce_std.in0, out: reduce_std.out0, axis: 0, keepdims: false}
- {cmd: reduce_max, in: reduce_max.in0, out: reduce_max.out0, axis: 0, keepdims: false}
- {cmd: reduce_min, in: reduce_min.in0, out: reduce_min.out0, axis: 0, keepdims: false}
- {cmd: argmax, in: argmax.in0, out: argmax.out0, axis: 0, keepdims: false}
- {cmd: argmin, in: argmin.in0, out: argmin.out0, axis: 0, keepdims: false}
- {cmd: upsample, in: upsample.in0, out: upsample.out0, size: [7, 2], mode: nearest_exact, layout: nhwc}
- {cmd: roi_align, in: [roi_align.in0, roi_align.in1], out: roi_align.out0, size: [2, 3], spatial_scale: 0.5, sampling_ratio: 2, aligned: true, layout: nhwc}
- {cmd: strided_copy, in: strided_copy.in0, out: strided_copy.out0, shape: [], strides: [], offset: 7}
- {cmd: datatype_conversion, in: float16.small, out: datatype_conversion#53, dtype: float64}
- {cmd: datatype_conversion, in: float16.large, out: datatype_conversion#54, dtype: float64}
- {cmd: datatype_conversion, in: bfloat16.small, out: datatype_conversion#55, dtype: float64}
- {cmd: datatype_conversion, in: bfloat16.large, out: datatype_conversion#56, dtype: float64}
- {cmd: datatype_conversion, in: float32.small, out: datatype_conversion#57, dtype: float64}
- {cmd: datatype_conversion, in: float32.large, out: datatype_conversion#58, dtype: float64}
- {cmd: datatype_conversion, in: float64.small, out: datatype_conversion#59, dtype: float64}
- {cmd: datatype_conversion, in: float64.large, out: datatype_conversion#60, dtype: float64}
- {cmd: datatype_conversion, in: int8.small, out: datatype_conversion#61, dtype: float64}
- {cmd: datatype_conversion, in: int8.large, out: datatype_conversion#62, dtype: float64}
- {cmd: datatype_conversion, in: uint8.small, out: datatype_conversion#63, dtype: float64}
- {cmd: datatype_conversion, in: uint8.large, out: datatype_conversion#64, dtype: float64}
- {cmd: datatype_conversion, in: int32.small, out: datatype_conversion#65, dtype: float64}
- {cmd: datatype_conversion, in: int32.large, out: datatype_conversion#66, dtype: float64}
- {cmd: datatype_conversion, in: int64.small, out: datatype_conversion#67, dtype: float64}
- {cmd: datatype_conversion, in: int64.large, out: datatype_conversion#68, dtype: float64}
- {cmd: datatype_conversion, in: bool.small, out: datatype_conversion#69, dtype: float64}
- {cmd: datatype_conversion, in: bool.large, out: datatype_conversion#70, dtype: float64}
outputs:
  loss: add#19
  probe0: add#9
  probe1: reshape#10
  dx: dx#45
  dw0: dw0#43
  dw1: dw1#41
  dw2: dw2#46
  dw3: dw3#47
  dw4: dw4#32
  dw5: dw5#48
  views: view#52
  add.out0: add.out0
  mul.out0: mul.out0
  scalar_mul.out0: scalar_mul.out0
  ewexp.out0: ewexp.out0
  ewsqrt.out0: ewsqrt.out0
  ewlog.out0: ewlog.out0
  clamp.out0: clamp.out0
  cmul.out0: cmul.out0
  ewsum.out0: ewsum.out0
  ewprod.out0: ewprod.out0
  ewdiv.out0: ewdiv.out0
  min.out0: min.out0
  max.out0: max.out0
  masked_fill.out0: masked_fill.out0
  relu.out0: relu.out0
  tanh.out0: tanh.out0
  leaky_relu.out0: leaky_relu.out0
  sigmoid.out0: sigmoid.out0
  swish.out0: swish.out0
  gelu.out0: gelu.out0
  scaled_dot_product_attention.out0: scaled_dot_product_attention.out0
  data_transfer.out0: data_transfer.out0
  comm_allreduce.out0: comm_allreduce.out0
  comm_reduce.out0: comm_reduce.out0
  comm_broadcast.out0: comm_broadcast.out0
  convolution.out0: convolution.out0
  convolution_transpose.out0: convolution_transpose.out0
  nms.out0: nms.out0
  nms.out1: nms.out1
  nms.out2: nms.out2
  histogram.out0: histogram.out0
  histogram.out1: histogram.out1
  mse.out0: mse.out0
  smooth_l1.out0: smooth_l1.out0
  binary_crossentropy.out0: binary_crossentropy.out0
  sigmoid_binary_crossentropy.out0: sigmoid_binary_crossentropy.out0
  sigmoid_binary_crossentropy.out1: sigmoid_binary_crossentropy.out1
  categorical_crossentropy.out0: categorical_crossentropy.out0
  softmax_crossentropy.out0: softmax_crossentropy.out0
  softmax_crossentropy.out1: softmax_crossentropy.out1
  gemm.out0: gemm.out0
  index_select.out0: index_select.out0
  set.out0: set.out0
  transpose.out0: transpose.out0
  format_transform.out0: format_transform.out0
  pad.out0: pad.out0
  softmax.out0: softmax.out0
  batch_norm.out0: batch_norm.out0
  batch_norm.out1: batch_norm.out1
  batch_norm.out2: batch_norm.out2
  layer_norm.out0: layer_norm.out0
  rmsnorm.out0: rmsnorm.out0
  group_norm.out0: group_norm.out0
  sgd.out0: sgd.out0
  sgd.out1: sgd.out1
  adam.out0: adam.out0
  adam.out1: adam.out1
  adam.out2: adam.out2
  adamw.out0: adamw.out0
  adamw.out1: adamw.out1
  adamw.out2: adamw.out2
  lamb.out0: lamb.out0
  lamb.out1: lamb.out1
  lamb.out2: lamb.out2
  rmsprop.out0: rmsprop.out0
  rmsprop.out1: rmsprop.out1
  rmsprop.out2: rmsprop.out2
  max_pool.out0: max_pool.out0
  average_pool.out0: average_pool.out0
  random_uniform.out0: random_uniform.out0
  random_normal.out0: random_normal.out0
  dropout.out0: dropout.out0
  dropout.out1: dropout.out1
  lstm.out0: lstm.out0
  reduce_sum.out0: reduce_sum.out0
  reduce_mean.out0: reduce_mean.out0
  reduce_norm1.out0: reduce_norm1.out0
  reduce_norm2.out0: reduce_norm2.out0
  reduce_prod.out0: reduce_prod.out0
  reduce_isnan.out0: reduce_isnan.out0
  reduce_var.out0: reduce_var.out0
  reduce_std.out0: reduce_std.out0
  reduce_max.out0: reduce_max.out0
  reduce_min.out0: reduce_min.out0
  argmax.out0: argmax.out0
  argmin.out0: argmin.out0
  upsample.out0: upsample.out0
  roi_align.out0: roi_align.out0
  strided_copy.out0: strided_copy.out0
  float16.inline: datatype_conversion#53
  float16.stored: datatype_conversion#54
  bfloat16.inline: datatype_conversion#55
  bfloat16.stored: datatype_conversion#56
  float32.inline: datatype_conversion#57
  float32.stored: datatype_conversion#58
  float64.inline: datatype_conversion#59
  float64.stored: datatype_conversion#60
  int8.inline: datatype_conversion#61
  int8.stored: datatype_conversion#62
  uint8.inline: datatype_conversion#63
  uint8.stored: datatype_conversion#64
  int32.inline: datatype_conversion#65
  int32.stored: datatype_conversion#66
  int64.inline: datatype_conversion#67
  int64.stored: datatype_conversion#68
  bool.inline: datatype_conversion#69
  bool.stored: datatype_conversion#70
