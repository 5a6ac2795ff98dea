#include <unordered_map>

#include "formats/pickle.hpp"

namespace accel::detail {
namespace {

using enum Opcode;

class Pickler {
 public:
  explicit Pickler(std::vector<const TensorBytes*>& storages) : storages_(storages) {}

  std::string run(const Datum& datum) {
    put(PROTO, uint8_t{2});
    write(datum);
    put(STOP);
    return std::move(bytes_);
  }

 private:
  template <typename... Numbers>
  void put(Opcode opcode, Numbers... arguments) {
    bytes_ += little_endian(opcode, arguments...);
  }

  void put_global(std::string_view module, std::string_view name) {
    put(GLOBAL);
    bytes_ += fmt::format("{}\n{}\n", module, name);
  }

  void write(const Datum& datum) {
    switch (datum.kind()) {
      case Datum::Kind::None:
        return put(NONE);
      case Datum::Kind::Bool:
        return put(datum.integer() != 0 ? NEWTRUE : NEWFALSE);
      case Datum::Kind::Integer:
        if (!std::in_range<int32_t>(datum.integer()))
          return put(LONG1, uint8_t{8}, datum.integer());
        return put(BININT, static_cast<int32_t>(datum.integer()));
      case Datum::Kind::Float:
        return put(BINFLOAT, __builtin_bswap64(std::bit_cast<uint64_t>(datum.number())));
      case Datum::Kind::Text:
        return write_text(datum.text());
      case Datum::Kind::Tensor:
        return write_tensor(*datum.tensor());
      case Datum::Kind::List:
        put(EMPTY_LIST);
        return write_items(datum, APPENDS);
      case Datum::Kind::Tuple:
        return write_items(datum, TUPLE);
      case Datum::Kind::Dict:
        put(EMPTY_DICT);
        return write_items(datum, SETITEMS);
      case Datum::Kind::Other:
        fail("cannot store {}", datum.describe());
    }
  }

  void write_text(const std::string& text) {
    if (!std::in_range<uint32_t>(text.size())) fail("cannot store a string of 4 GiB or more");
    put(BINUNICODE, static_cast<uint32_t>(text.size()));
    bytes_ += text;
  }

  void write_items(const Datum& datum, Opcode closing) {
    put(MARK);
    for (size_t index = 0; index < datum.items().size(); ++index) {
      if (closing == SETITEMS) write(datum.keys()[index]);
      write(datum.items()[index]);
    }
    put(closing);
  }

  // Newer types have no storage class of their own.
  void write_tensor(const TensorBytes& tensor) {
    if (tensor.type.bits % 8 != 0) fail("cannot pickle {}. Use safetensors.", tensor.describe());
    const bool is_typed = !tensor.type.storage_class.empty();
    const auto [entry, is_new] = keys_.try_emplace(&tensor, storages_.size());
    if (is_new) storages_.push_back(&tensor);
    put_global("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3");
    put(MARK);
    put(MARK);
    write("storage");
    is_typed ? put_global("torch", tensor.type.storage_class)
             : put_global("torch.storage", "UntypedStorage");
    write(std::to_string(entry->second));
    write("cpu");
    write(is_typed ? tensor.elements : tensor.bytes);
    put(TUPLE);
    put(BINPERSID);
    write(0);
    write(tuple_of(tensor.shape));
    write(tuple_of(row_major(tensor.shape)));
    write(false);
    put_global("collections", "OrderedDict");
    put(EMPTY_TUPLE);
    put(REDUCE);
    if (!is_typed) put_global("torch", tensor.type.name);
    put(TUPLE);
    put(REDUCE);
  }

  std::vector<const TensorBytes*>& storages_;
  std::unordered_map<const TensorBytes*, size_t> keys_;
  std::string bytes_;
};

}  // namespace

std::string pickle(const Datum& datum, std::vector<const TensorBytes*>& storages,
                   int64_t most_values) {
  std::string pickled = Pickler(storages).run(datum);
  try {
    if (std::ssize(pickled) > file_limits::pickle_bytes) {
      throw Malformed("its pickle has {} bytes: the limit is {}", pickled.size(),
                      file_limits::pickle_bytes);
    }
    ByteReader bytes(pickled);
    unpickle(bytes, {.make_tensor = [](const PickledTensor& /*tensor*/) { return Datum(); },
                     .most_values = most_values});
  } catch (const Malformed& error) {
    fail(
        "cannot store a file that could not be loaded, since {}. Put long lists of numbers in "
        "tensors, and nest less.",
        error.what());
  }
  return pickled;
}

}  // namespace accel::detail
