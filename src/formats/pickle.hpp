// Python's pickles, as data only. LibTorch's own unpickler refuses what Accelerate writes, such as
// an OrderedDict or a NumPy array.
#pragma once

#include "formats/datum.hpp"
#include "formats/limits.hpp"
#include "formats/script_classes.hpp"

namespace accel::detail {

/// What `torch.save` puts in a pickle in place of a tensor's memory.
struct StorageReference {
  const ElementType* type = nullptr;
  std::string key;
  /// Set only in files from before PyTorch 1.0, where a storage could be a view of another.
  int64_t view_offset = 0;
  std::optional<int64_t> view_size{};

  auto operator<=>(const StorageReference&) const = default;
};

/// A tensor, `offset` elements into its storage. Its type is the storage's unless that is untyped.
struct PickledTensor {
  StorageReference storage;
  const ElementType* type = nullptr;
  int64_t offset = 0;
  Shape shape;
  Shape strides;

  auto operator<=>(const PickledTensor&) const = default;
};

struct PickleOptions {
  std::function<Datum(const PickledTensor&)> make_tensor;
  /// Called for every storage, also inside objects that are not rebuilt. An unknown type is null.
  std::function<void(std::string_view key, const ElementType*)> on_storage{};
  /// The modules of these classes become their state dicts.
  const ScriptClasses* classes = nullptr;
  int64_t most_values = file_limits::pickle_values;
};

/// Reads one pickle and leaves `bytes` after it. Nothing that the pickle names is called: objects
/// other than tensors and dicts become `Datum::other`. Time and memory are bounded by a multiple of
/// `most_values`. Throws `Malformed`.
Datum unpickle(ByteReader& bytes, const PickleOptions& options);

/// Writes a pickle that `torch.load` takes with `weights_only=True`. Each distinct tensor is added
/// to `storages`, and its index there is its key. Throws `Error` if `unpickle` would refuse it.
std::string pickle(const Datum& datum, std::vector<const TensorBytes*>& storages,
                   int64_t most_values = file_limits::own_pickle_values);

/// The names are those of Python's pickletools.
enum class Opcode : std::uint8_t {
  MARK = '(',
  STOP = '.',
  POP = '0',
  POP_MARK = '1',
  DUP = '2',
  BINBYTES = 'B',
  SHORT_BINBYTES = 'C',
  BINFLOAT = 'G',
  INT = 'I',
  BININT = 'J',
  BININT1 = 'K',
  BININT2 = 'M',
  NONE = 'N',
  BINPERSID = 'Q',
  REDUCE = 'R',
  BINSTRING = 'T',
  SHORT_BINSTRING = 'U',
  BINUNICODE = 'X',
  EMPTY_LIST = ']',
  APPEND = 'a',
  BUILD = 'b',
  GLOBAL = 'c',
  APPENDS = 'e',
  BINGET = 'h',
  LONG_BINGET = 'j',
  BINPUT = 'q',
  LONG_BINPUT = 'r',
  SETITEM = 's',
  TUPLE = 't',
  SETITEMS = 'u',
  EMPTY_TUPLE = ')',
  EMPTY_DICT = '}',
  PROTO = 0x80,
  NEWOBJ = 0x81,
  TUPLE1 = 0x85,
  TUPLE2 = 0x86,
  TUPLE3 = 0x87,
  NEWTRUE = 0x88,
  NEWFALSE = 0x89,
  LONG1 = 0x8a,
  LONG4 = 0x8b,
  SHORT_BINUNICODE = 0x8c,
  EMPTY_SET = 0x8f,
  ADDITEMS = 0x90,
  FROZENSET = 0x91,
  NEWOBJ_EX = 0x92,
  STACK_GLOBAL = 0x93,
  MEMOIZE = 0x94,
  FRAME = 0x95,
  BYTEARRAY8 = 0x96
};

}  // namespace accel::detail
