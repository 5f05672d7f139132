// The products for the gradient of the bias, without tensor cores.
#pragma once

#include <attn/kernels/bias_gradient.cuh>
#include <attn/kernels/portable_products.cuh>

namespace attn {

// Has the members of `SlicedProducts`, which describes them, and loads nothing ahead.
template <class Config, class Tile> class PlainProducts {
  using Products = PortableProducts<typename Config::Element, Tile, 8>;
  using Product = typename Products::Product;

 public:
  static constexpr int kSharedBytes = Products::kSharedBytes;

  ATTN_DEVICE explicit PlainProducts(int) {}
  ATTN_DEVICE void start(const Factors&) const {}

  ATTN_DEVICE Product scores(const Factors& own, const Factors&) const {
    return multiply<Config::kQkDim>(own);
  }

  ATTN_DEVICE Product d_scores(const Factors& own, const Factors&, bool) const {
    return multiply<Config::kVDim>(own);
  }

 private:
  template <int Dim> static ATTN_DEVICE Product multiply(const Factors& factors) {
    const auto locate_in = [](const TileRows& rows) {
      return [&](int row) { return rows.has(row) ? rows.at(row) : nullptr; };
    };
    return Products(factors.queries.present.end)
        .template multiply<Dim>(locate_in(factors.queries), locate_in(factors.keys));
  }
};

}  // namespace attn
