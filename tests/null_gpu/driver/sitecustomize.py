"""The parts of the null GPU that lie above CUDA's calls. Each is applied when, and if, its module is imported."""

import sys
import warnings
from importlib.machinery import PathFinder

_libraries = []  # an operator stays replaced only while its library is alive


def _replace_cudnn(torch):
    """cuDNN links CUDA statically, so its operators become bare allocations of their results."""

    def attention(queries, keys, values, mask, log_sum_exp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
        seed, offset = (queries.new_empty((), dtype=torch.long) for _ in range(2))
        sums = queries.new_empty((*queries.shape[:3], 1), dtype=torch.float32)
        return torch.empty_like(queries), sums, None, None, queries.shape[2], keys.shape[2], seed, offset, None

    def convolution(x, weight, padding, stride, dilation, groups, *flags):
        axes = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
        sizes = [(size + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for size, kernel, pad, step, gap in axes]
        is_channels_last = any(each.dim() == 4 and each.stride(1) == 1 < each.stride(3) for each in (x, weight))
        layout = torch.channels_last if is_channels_last else torch.contiguous_format
        return torch.empty((len(x), len(weight), *sizes), dtype=x.dtype, device=x.device, memory_format=layout)

    def attention_by_offsets(queries, keys, values, mask, query_starts, key_starts, *sizes, **options):
        assert queries.dim() == 3 and query_starts.shape == key_starts.shape and key_starts.dtype == torch.int32
        seed, offset = (queries.new_empty((), dtype=torch.long) for _ in range(2))
        sums = queries.new_empty((*queries.shape[:2], 1), dtype=torch.float32)
        return torch.empty_like(queries), sums, query_starts, key_starts, *sizes[:2], seed, offset, None

    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        library.impl("_scaled_dot_product_cudnn_attention", attention, "CUDA")
        library.impl("_cudnn_attention_forward", attention_by_offsets, "CUDA")
        library.impl("cudnn_convolution", convolution, "CUDA")


def _count_cards_without_nvml(cuda):
    cuda._device_count_nvml = lambda: -1  # it would find the machine's real cards


_PATCHES = {
    "torch": _replace_cudnn,
    "torch.cuda": _count_cards_without_nvml,
}


class _PatchAfterImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _PATCHES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _PATCHES[name](sys.modules[name])

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchAfterImport)
