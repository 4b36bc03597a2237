from support.rewrite_cases import Case

X = "x: float32<1, 4, 4, 1>; w: float32<3, 3, 1, 2>; "
PAD = 'p = MirrorPad(r, [[0, 0], [1, 1], [1, 1], [0, 0]], mode="REFLECT"); '
RESIZE, CONV = "r = ResizeBilinear(x, [8, 8]); ", 'y = Conv2D(p, w, strides=[1, 1, 1, 1], padding="VALID")'


def case(optimizer, text, miss, **settings):
    return Case(optimizer, X + text, miss, {"settings": {optimizer: settings}})


CASES = {
    "default_attribute": case("add_default_attributes", "m: float32<2, 2>; y = MatMul(m, m)", ("MatMul", "AddV2")),
    "strip_default_attributes.default_attribute": case(
        "strip_default_attributes", "m: float32<2, 2>; y = MatMul(m, m, grad_a=false)", ("false", "true")
    ),
    "concat": case("backport_concatv2", "y = ConcatV2(x, x, 1)", ("ConcatV2(x, x, 1)", "Concat(1, x, x)")),
    "pad_and_conv": case("fuse_pad_and_conv", "r = Neg(x); " + PAD + CONV, (CONV, CONV + "; z = Neg(p)")),
    "resize_and_conv": case("fuse_resize_and_conv", RESIZE + CONV.replace("(p", "(r"), ("Bilinear", "Area")),
    "resize_pad_and_conv": case("fuse_resize_pad_and_conv", RESIZE + PAD + CONV, ("Bilinear", "Area")),
    "print": case("insert_logging", "r = Relu(x); y = Tanh(r)", ("Relu", "Neg"), op="Relu"),
    "name": Case(
        "obfuscate_names",
        "x: float32; z = Neg(x); y = Neg(z)",
        {"preserve": ["z"]},
        {"outputs": ["y"], "inputs": ["x"]},
    ),
    "remove_attribute.attribute": case(
        "remove_attribute", "y = LeakyRelu(x, alpha=0.5)", (", alpha=0.5", ""), attribute_name="alpha"
    ),
    "control": case("remove_control_dependencies", "n = Neg(x); y = Tanh(x, ^n)", (", ^n", "")),
    "Identity": case("remove_nodes", "r = Identity(x); y = Tanh(r)", {"preserve": ["r"]}, op="Identity"),
    "rename_attribute.attribute": case(
        "rename_attribute",
        "y = LeakyRelu(x, slope=0.5)",
        ("slope", "alpha"),
        old_attribute_name="slope",
        new_attribute_name="alpha",
    ),
    "op": case("rename_op", "y = AddV2(x, x)", ("AddV2", "Sub"), old_op_name="AddV2", new_op_name="Add"),
    "device": Case(
        "set_device",
        'x = Placeholder(dtype=float32) @ "/device:CPU:0"; y = Neg(x)',
        ("Neg(x)", 'Neg(x) @ "/device:CPU:0"'),
        {"settings": {"set_device": {"device": "/device:CPU:0"}}},
    ),
    "strip": Case(
        "strip_unused_nodes", "raw: float32; x = Sqrt(raw); y = Tanh(x)", {"inputs": ["raw"]}, {"inputs": ["x"]}
    ),
}
