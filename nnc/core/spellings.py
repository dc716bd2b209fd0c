"""The names that other libraries use, from which error messages lead to those of nnc."""

# Each line has a name of nnc, then other names for it. A suggestion takes the first line whose
# name is among the choices, so one table serves commands, functions and arguments.
_SYNONYMS = """
    axis dim dims axes
    axes dims dim axis perm
    axis1 dim0
    axis2 dim1
    axis_a dim0
    axis_b dim1
    start_axis start_dim
    end_axis end_dim
    keepdims keepdim keep_dims
    ddof unbiased
    k diagonal
    ord p
    size shape
    shape size newshape
    loc mean
    scale std
    min a_min
    max a_max
    num steps
    depth num_classes
    samples num_samples
    replace replacement
    rate lr learning_rate
    decay weight_decay
    epsilon eps
    constant_values value

    gemm matmul mat_mul mm bmm dot linear dense addmm
    swish silu
    softmax_crossentropy cross_entropy crossentropy cross_entropy_loss softmax_cross_entropy
    categorical_crossentropy nll_loss
    binary_crossentropy binary_cross_entropy bce bce_loss
    sigmoid_binary_crossentropy binary_cross_entropy_with_logits bce_with_logits
    mse mse_loss mean_squared_error
    smooth_l1 smooth_l1_loss huber_loss huber
    convolution conv conv1d conv2d conv3d
    convolution_transpose conv_transpose conv_transpose1d conv_transpose2d conv_transpose3d deconv
    max_pool max_pool1d max_pool2d max_pool3d
    average_pool avg_pool avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d global_average_pool
    scaled_dot_product_attention attention sdpa flash_attention
    rotary_embedding rope
    rmsnorm rms_norm
    group_norm instance_norm
    upsample interpolate resize
    index_select embedding take
    gather_elements gather take_along_axis take_along_dim
    scatter_elements scatter scatter_add
    datatype_conversion cast astype convert
    data_transfer copy clone identity
    detach stop_gradient
    ewexp exp
    ewlog log ln
    ewsqrt sqrt
    ewdiv div divide true_divide
    sub subtract
    mul multiply
    neg negative
    pow power
    mod remainder fmod
    max maximum
    min minimum
    clamp clip relu6 hardtanh
    reduce_sum sum
    reduce_mean mean average
    reduce_prod prod
    reduce_max amax
    reduce_min amin
    reduce_var var variance
    reduce_std std
    reduce_norm2 norm
    reduce_logsumexp logsumexp
    concat cat concatenate hstack vstack stack
    top_k topk sort argsort
    trilu tril triu
    set fill full zeros ones
    random_normal randn normal
    random_uniform rand uniform
    equal eq
    not_equal ne
    less lt
    less_equal le
    greater gt
    greater_equal ge

    matmul mm bmm
    divide div true_divide
    subtract sub
    multiply mul
    negative neg
    clip clamp
    max amax
    min amin
    mean average
    expand_dims unsqueeze
    permute_dims permute
    moveaxis movedim
    reshape view
    broadcast_to expand expand_as
    split chunk tensor_split array_split
    unstack unbind
    repeat repeat_interleave
    take index_select
    take_along_axis gather take_along_dim
    where masked_fill
    tensor array asarray as_tensor
    seed manual_seed
    save_weights save
    random.normal randn randn_like normal
    random.uniform rand rand_like uniform
    random.integers randint
    random.permutation randperm
    random.categorical multinomial
    linalg.norm norm
    nn.Module module
    nn.Parameter parameter
    normal randn standard_normal
    uniform rand random
    integers randint
    permutation randperm shuffle
    categorical multinomial choice
"""


def synonyms(name: str) -> list[str]:
    """Returns the names that nnc may have for `name`, whatever its capitals and underscores."""
    plain = name.casefold().replace("_", "")
    lines = map(str.split, _SYNONYMS.splitlines())
    return [line[0] for line in lines if plain in (word.replace("_", "") for word in line)]
