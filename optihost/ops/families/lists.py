"""Tensor lists, and the TensorArrays of v1 loops. A handle's `content` holds for every tensor that can be read."""

from optihost.ops import sizes
from optihost.ops.facts import Dim, Fact, Shape, Size, common
from optihost.ops.registry import Attrs, cannot_raise, shape_rule


def _element_shape(given: Fact) -> Shape:
    """A shape in which -1 is any size. A scalar stands for any rank."""
    dims = sizes.listed(given) if given.rank == 1 else None
    return None if dims is None else tuple([None if dim == -1 else dim for dim in dims])


def _list_of(attrs: Attrs, shape: Shape) -> Fact:
    return Fact(shape=(), content=Fact(attrs["element_dtype"], shape))


def _inside(handle: Fact) -> Shape:
    return handle.content.shape if handle.content else None


@shape_rule("EmptyTensorList", "TensorListReserve")
def _new_list(attrs: Attrs, element_shape: Fact, count: Fact) -> Fact:
    return _list_of(attrs, _element_shape(element_shape))


@shape_rule("TensorListFromTensor")
def _from_tensor(attrs: Attrs, x: Fact, element_shape: Fact) -> Fact:
    return _list_of(attrs, _element_shape(element_shape) if x.shape is None else x.shape[1:])


@shape_rule("TensorListPushBack", "TensorListSetItem")
def _with_item(attrs: Attrs, handle: Fact, *arguments: Fact) -> Fact | Shape:
    if handle.content is None or attrs.get("resize_if_index_out_of_bounds"):
        return ()
    return _list_of(attrs, common(handle.content, Fact(shape=arguments[-1].shape)).shape)


@shape_rule("TensorListGetItem")
def _item(attrs: Attrs, handle: Fact, index: Fact, element_shape: Fact) -> Shape:
    # The kernel hands out a stored tensor without looking at the shape that it is given.
    return _inside(handle)


@shape_rule("TensorListPopBack")
def _popped(attrs: Attrs, handle: Fact, element_shape: Fact) -> list[Fact | Shape]:
    return [handle, _inside(handle)]


def _stacked(count: Dim, handle: Fact, element_shape: Fact) -> Shape:
    """The given shape comes first, because it decides alone when there is nothing to stack."""
    inside, given = _inside(handle), sizes.listed(element_shape)
    if given is None or element_shape.rank != 1:
        return (count, *inside) if inside is not None and element_shape.rank == 0 else None
    if inside is None or len(inside) != len(given):
        inside = sizes.unknown(len(given))
    return (count, *(held if dim == -1 else dim for dim, held in zip(given, inside, strict=True)))


@shape_rule("TensorListStack")
def _stack(attrs: Attrs, handle: Fact, element_shape: Fact) -> Shape:
    return _stacked(attrs["num_elements"] if attrs["num_elements"] >= 0 else None, handle, element_shape)


@shape_rule("TensorListConcatV2")
def _concat(attrs: Attrs, handle: Fact, element_shape: Fact, lengths: Fact) -> list[Shape]:
    shape = _stacked(None, handle, element_shape)
    return [(None, *shape[2:]) if shape and len(shape) > 1 else None, (None,)]


@shape_rule("TensorListGather")
def _gather(attrs: Attrs, handle: Fact, indices: Fact, element_shape: Fact) -> Shape:
    return _stacked(indices.shape[0] if indices.shape and len(indices.shape) == 1 else None, handle, element_shape)


@shape_rule(
    *("TensorListLength", "TensorListResize", "TensorListScatter", "TensorListScatterIntoExistingList"),
    *("TensorListScatterV2", "TensorListSplit", "TensorArraySizeV3"),
)
def _scalar(attrs: Attrs, *_: Fact) -> Shape:
    return ()


@shape_rule("TensorArrayV3")
def _new_array(attrs: Attrs, size: Fact) -> list[Fact | Shape]:
    # The handle is a scalar when the graph runs, and a pair to TensorFlow's shape function. Neither is relied on.
    return [Fact(content=Fact(attrs["dtype"], attrs["element_shape"].dims)), ()]


@shape_rule("TensorArrayScatterV3", "TensorArraySplitV3", "TensorArrayWriteV3")
def _flow(attrs: Attrs, *inputs: Fact) -> Shape:
    return inputs[-1].shape


@shape_rule("TensorArrayGradV3")
def _gradient_array(attrs: Attrs, handle: Fact, flow: Fact) -> list[Shape]:
    return [None, () if flow.shape == () else None]


@shape_rule("TensorArrayReadV3")
def _read(attrs: Attrs, handle: Fact, index: Fact, flow: Fact) -> Shape:
    return _inside(handle)


@shape_rule("TensorArrayGatherV3")
def _gather_array(attrs: Attrs, handle: Fact, indices: Fact, flow: Fact) -> Shape:
    shape = sizes.agree_shapes([_inside(handle), attrs["element_shape"].dims])
    return None if shape is None else (*sizes.ranked(indices, 1), *shape)


def _is_element_shape(given: Fact) -> bool:
    dims = given.elements
    if dims is None or given.rank != 1:
        return dims == (-1,) and given.rank == 0
    return all(isinstance(dim, Size) or (dim is not None and dim >= -1) for dim in dims)


@cannot_raise("TensorListReserve")
def _count_is_valid(attrs: Attrs, element_shape: Fact, count: Fact) -> bool:
    length = sizes.single(count) if count.rank == 0 else None
    return _is_element_shape(element_shape) and (isinstance(length, Size) or (length is not None and length >= 0))


@cannot_raise("TensorListFromTensor")
def _rows_fit(attrs: Attrs, x: Fact, element_shape: Fact) -> bool:
    if not x.shape or not _is_element_shape(element_shape):
        return False
    wanted = _element_shape(element_shape)
    return wanted is None or all(given in (None, dim) for given, dim in zip(wanted, x.shape[1:], strict=True))
