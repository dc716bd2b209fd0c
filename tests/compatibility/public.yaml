# The public interface of nnc. Every other name is internal, with or without an underscore.
#
# To make a name public, add it here, and to its module's `__all__` if it has one. The next release
# then freezes the name and its signature in released.txt.

# The names in each module.
nnc:
    BoundsError Command DType DTypeError DeviceError DivergenceError Error FileError Graph
    GraphError OperandError OutOfMemoryError ParameterError Plan RankError Recipe ShapeError
    Signal Stream Symbol Tensor Trainer cmd cmd_exec command describe devices empty find_nan
    from_dlpack from_numpy full get_num_threads initialize load load_recipe profile rank
    rank_count read_input release_memory schedules schema set_num_threads subgraph tensor train
    zeros

nnc.cmd:
    abs adam adamw add arange argmax argmax_pool argmin atan average_pool batch_norm
    binary_crossentropy categorical_crossentropy ceil clamp cmul comm_allreduce comm_broadcast
    comm_reduce compression_lssc concat convolution convolution_transpose cos cumsum
    data_transfer datatype_conversion dropout elu equal erf ewdiv ewexp ewlog ewprod ewsqrt
    ewsum flip floor format_transform gather_elements gather_nd gelu gemm greater greater_equal
    group_norm hard_sigmoid hard_swish histogram index_select isinf isnan lamb layer_norm
    leaky_relu less less_equal log_softmax logical_and logical_not logical_or logical_xor lrn
    lstm masked_fill max max_pool min mish mod mse mul neg nms noop not_equal one_hot pad
    permute pow prelu random_normal random_uniform reciprocal reduce_isnan reduce_logsumexp
    reduce_max reduce_mean reduce_min reduce_norm1 reduce_norm2 reduce_prod reduce_std
    reduce_sum reduce_var relu rmsnorm rmsprop roi_align round scalar_mul
    scaled_dot_product_attention scatter_elements scatter_nd set sgd sigmoid
    sigmoid_binary_crossentropy sign sin smooth_l1 softmax softmax_crossentropy softplus
    strided_copy strided_sum sub swish tan tanh tile top_k transpose trilu trunc_div upsample
    where

nnc.schedules:
    Schedule cosine step warmup

nnc.extend:
    Axes Axis Count Flag Forward Kernel Number Spec backward between broadcast_shape
    common_dtype forward include_dir one_of register require_shape

nnc.testing:
    check_gradient compare_backends

# The members of each class. A class also has those that are listed for its base.
nnc.Command:
    backward executor forward is_backward names_sizes params reads resolve sized title __call__

nnc.DType:
    BFLOAT16 BOOL FLOAT16 FLOAT32 FLOAT64 INT32 INT64 INT8 UINT8 is_float itemsize numpy

nnc.Graph:
    add assign backward compile constant constants dimensions input inputs minimize nodes output
    outputs parameter parameters preprocess preprocessing producer prune rename save
    select_parameters symbol symbols writer __contains__ __getitem__ __iter__

nnc.Plan:
    arena_bytes inputs outputs rehearsal run schedule_for updates

nnc.Recipe:
    batch_size clip_norm epochs factor freeze frozen model_outputs nodes prepare schedule seed
    shuffle steps unfreeze validation

nnc.Signal:
    done synchronize

nnc.Stream:
    signal submit synchronize wait __enter__ __exit__

nnc.Symbol:
    dtype expand graph kind name ndim permute reshape shape spec trainable variable view
    __getitem__ __iter__

nnc.Tensor:
    address allocate borrow contiguous copy device dtype is_contiguous item layout nbytes ndim
    numpy offset permute read_only reshape shape size strides to tolist view writable __array__
    __bool__ __dlpack__ __dlpack_device__ __float__ __getitem__ __int__ __iter__ __len__

nnc.Trainer:
    follow_first_rank rate restore state step

nnc.extend.Forward:
    auxiliary backward_reads broadcasts check_outputs check_parameters checks_values
    count_backward_passes count_bytes count_flops explicit_params fans_out flops_per_element
    ignored_by_backward implied_input in_mode in_place input_slots inputs is_random may_share
    name no_gradient output_specs outputs replace variadic_count writes

nnc.extend.Kernel:
    accepts emit

nnc.extend.Spec:
    dtype rank shape size
