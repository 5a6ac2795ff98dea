// cp_size and sp_size.
#include "support/untouched.hpp"
#include "torch_internals/autograd.hpp"

namespace accel::tests {
namespace {

using Mask = AttentionShape::Mask;

class Sequences : public UntouchedTest {
 protected:
  [[nodiscard]] std::vector<Options> every_exchange() const {
    return {{.cp_size = ranks},
            {.cp_size = ranks, .cp_comm_strategy = ContextCommStrategy::Alltoall},
            {.sp_size = ranks}};
  }
};

TEST_F(Sequences, NeedNotDivideInLengthOrInHeads) {
  for (const Options& options : every_exchange()) {
    for (const AttentionShape& shape :
         {AttentionShape{}, AttentionShape{.heads = 5, .key_heads = 5, .mask = Mask::None},
          AttentionShape{.heads = 6, .key_heads = 3, .value_width = 5}}) {
      EXPECT_TRUE(trains_like_one_process(options, decoder(shape), {13, 16, 3, 9}))
          << shape.heads << " heads, sp_size " << options.sp_size.value_or(1);
    }
  }
}

TEST_F(Sequences, TakeAnyMaskAndAnAttentionThatIsWrittenOut) {
  for (const Options& options : every_exchange()) {
    for (const Mask mask : {Mask::DenseCausal, Mask::Window, Mask::Learned}) {
      EXPECT_TRUE(trains_like_one_process(options, decoder({.mask = mask}), {13, 12}))
          << static_cast<int>(mask);
    }
    EXPECT_TRUE(
        trains_like_one_process(options, decoder({.key_heads = 4, .is_written_out = true}), {13}));
  }
}

TEST_F(Sequences, AreGatheredForWhatMixesPositions) {
  const auto make = decoder({}, [](Decoder& /*model*/, const at::Tensor& x) {
    return x.roll(1, 1) + (x.cumsum(1) / 9) - x.mean(1, true) + x.select(1, 0).unsqueeze(1);
  });
  for (const Options& options : every_exchange())
    EXPECT_TRUE(trains_like_one_process(options, make, {13, TokenModel::width, 8}));
}

TEST_F(Sequences, LeaveEachRankItsShareOfTheActivations) {
  const auto count_saved = [&](const Options& options) {
    restart(options);
    const auto model = accelerator->prepare(decoder({.heads = 6, .key_heads = 6})());
    double elements = 0;
    const detail::SavedTensorScope counting([&](const at::Tensor& tensor) {
      elements += static_cast<double>(tensor.numel());
      return [held = tensor.tensor_data()] { return held; };
    });
    static_cast<void>(model(on_device(at::zeros({64, 12}, at::kLong))));
    return elements;
  };
  const double whole = count_saved({});
  for (const Options& options : every_exchange())
    EXPECT_LT(count_saved(options), 1.2 * whole / ranks) << options.sp_size.value_or(1);
}

TEST_F(Sequences, ThatNoModelDividesAreAnError) {
  restart({.cp_size = ranks});
  const auto model = accelerator->prepare(make_mlp());
  EXPECT_TRUE(refuses([&] { accelerator->backward(model(batch_at({}).data).sum()); },
                      {"cp_size", "no prepared model has run an attention"}));
  EXPECT_TRUE(
      refuses([&] { restart({.cp_size = ranks, .sp_size = ranks}); }, {"cp_size", "sp_size"}));
}

TEST_F(Sequences, ThatDifferBetweenTheirRanksAreAnError) {
  restart({.cp_size = ranks});
  const auto model = accelerator->prepare(decoder()());
  EXPECT_TRUE(refuses([&] { model(on_device(sequences_at(rank, 12).data)); }, {"cp_size", "same"}));
}

}  // namespace
}  // namespace accel::tests
