"""What every part stands on: paths, keys, checks, users' arrays, programs and files."""

from purenet.core._arrays import as_array, as_values, for_device, is_array, shapes_at, shapes_of
from purenet.core._checks import (
    check_count,
    check_number,
    check_seed,
    check_share,
    is_real,
    is_whole,
)
from purenet.core._digests import (
    arrays_sha256,
    away_from_other_meshes,
    in_background,
    is_key,
    is_split,
    leaf_name,
    on_host,
    raw_bytes,
    tree_sha256,
    weights_sha256,
)
from purenet.core._dropout import Drop, draws_for
from purenet.core._examples import (
    Arrays,
    Batches,
    Examples,
    Source,
    as_data,
    as_examples,
    as_inputs,
    check_precision,
    count_examples,
    count_pairs,
    example_bytes,
    in_column_order,
    slices,
    take,
)
from purenet.core._files import PARTIAL_PATTERN, make_folder, write_atomically
from purenet.core._generators import check_no_draws, without_global_draws
from purenet.core._keys import Keyring, as_threefry, fold_names, key_from_seed
from purenet.core._machine import cache_folder, core_count
from purenet.core._permutation import permutation
from purenet.core._pieces import run_in_pieces
from purenet.core._programs import Program, traced_anew, up_to_date
from purenet.core._safetensors import (
    NotSafetensorsError,
    Tensor,
    open_tensors,
)
from purenet.core._safetensors import encode as encode_tensors
from purenet.core._save import load, save
from purenet.core._tree_file import DamagedFileError, TreeFile, encode
from purenet.core._types import is_float, unsharded, wide, wide_type, widened
from purenet.core._variables import (
    FrozenState,
    Path,
    Variables,
    as_paths,
    check_frozen,
    check_leaves,
    check_patterns,
    is_under,
    leaves_by_name,
    leaves_by_path,
    near_paths,
    read,
    seen_from,
    unmatched,
    written,
)
from purenet.core._weights import joined, to_evaluate, weights_to_keep
from purenet.core.jaxprs import MOVING, analysing, equations, flow, is_analysed, jaxpr_of
