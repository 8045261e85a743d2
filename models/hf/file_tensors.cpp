#include "models/hf/file_tensors.h"

#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <map>

namespace switchyard::models {
namespace {

using formats::Window;

// What stays float32 among narrower weights is sure to be aligned only at a file's start.
std::vector<nn::NamedParameter> in_file_order(nn::Module& model) {
  std::vector<nn::NamedParameter> all = model.named_parameters();
  std::ranges::stable_partition(all, &nn::Parameter::is_saved_as_float32,
                                &nn::NamedParameter::slot);
  return all;
}

std::string expert_tensor_name(const std::string& parameter, int64_t expert) {
  constexpr std::string_view kList = "experts.";
  return std::string(parameter).insert(parameter.rfind(kList) + kList.size(),
                                       fmt::format("{}.", expert));
}

std::vector<FileTensor> tensors_of(const nn::NamedParameter& parameter) {
  const auto& [name, slot] = parameter;
  const std::vector<int64_t> sizes = slot->whole_sizes();
  if (slot->sharding() != nn::Sharding::kByExpert) return {{name, sizes, name, slot}};
  std::vector<FileTensor> all;
  all.reserve(sizes[0]);
  for (int64_t e = 0; e < sizes[0]; ++e)
    all.push_back({expert_tensor_name(name, e), {sizes.begin() + 1, sizes.end()}, name, slot, e});
  return all;
}

// What tensor parallelism leaves of it on this rank.
Window own_part(const FileTensor& tensor) {
  const nn::Parameter& slot = *tensor.slot;
  if (tensor.expert) return Window::whole(tensor.sizes);
  Window part = Window::whole(slot->sizes());
  (slot.split_dim() == 0 ? part.rows : part.columns).first = slot.first_index();
  return part;
}

// Where a piece lies: elements `begin` to `end` of the part that starts at `first_index`.
struct Place {
  struct Overlap {
    int64_t in_piece;
    int64_t in_tensor;  // Or in that part of it.
    int64_t count;
  };

  static Place of(const nn::Piece& piece) {
    return {piece.parameter.slot->first_index(), piece.begin, piece.begin + piece.values.numel()};
  }

  Overlap overlap(const FileTensor& tensor) const {
    if (!tensor.expert) return {0, begin, end - begin};
    const int64_t size = c10::multiply_integers(tensor.sizes);
    const int64_t start = (*tensor.expert - first_index) * size;
    const int64_t from = std::clamp(start, begin, end);
    return {from - begin, from - start, std::clamp(start + size, begin, end) - from};
  }

  int64_t first_index = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

std::vector<Place> gather_places(const Place& mine, const parallel::Group& ranks) {
  const Tensor row = at::tensor({mine.first_index, mine.begin, mine.end}, at::kLong);
  const Tensor table = ranks.all_gather(row.unsqueeze(0));
  const auto rows = table.accessor<int64_t, 2>();
  std::vector<Place> places;
  places.reserve(rows.size(0));
  for (int64_t r = 0; r < rows.size(0); ++r) places.push_back({rows[r][0], rows[r][1], rows[r][2]});
  return places;
}

// The shards of one part come in order of rank.
Tensor assemble(const Tensor& received, const std::vector<int64_t>& counts,
                const std::vector<Place>& places, std::vector<int64_t> sizes, int64_t split_dim) {
  const std::vector<Tensor> shards = received.split_with_sizes(counts);
  std::map<int64_t, std::vector<Tensor>> by_part;
  for (size_t r = 0; r < places.size(); ++r) {
    if (counts[r] > 0) by_part[places[r].first_index].push_back(shards[r]);
  }
  if (by_part.size() == 1) return received.view(sizes);
  sizes[split_dim] = -1;
  std::vector<Tensor> parts;
  parts.reserve(by_part.size());
  for (const auto& [first_index, own] : by_part) parts.push_back(at::cat(own).view(sizes));
  return at::cat(parts, split_dim);
}

}  // namespace

std::vector<FileTensor> file_tensors(nn::Module& model) {
  std::vector<FileTensor> all;
  for (const nn::NamedParameter& parameter : in_file_order(model))
    std::ranges::move(tensors_of(parameter), std::back_inserter(all));
  return all;
}

void fill_pieces(Pieces pieces,
                 const std::function<Tensor(const FileTensor&, const Window&)>& source) {
  for (const nn::Piece& piece : pieces) {
    for (const FileTensor& tensor : tensors_of(piece.parameter)) {
      const auto [in_piece, in_tensor, count] = Place::of(piece).overlap(tensor);
      if (count == 0) continue;
      Window window = own_part(tensor);
      const int64_t width = window.columns.count;
      const int64_t skipped = in_tensor % width;
      window.rows = window.rows[{in_tensor / width, (skipped + count + width - 1) / width}];
      piece.values.narrow(0, in_piece, count)
          .copy_(source(tensor, window).flatten().narrow(0, skipped, count));
    }
  }
}

void fill_pieces(Pieces pieces, const std::function<Tensor(const FileTensor&)>& source) {
  fill_pieces(pieces, [&](const FileTensor& tensor, const Window& window) {
    return window.of(source(tensor));
  });
}

void gather_pieces(nn::Module& model, Pieces pieces, Tensor nn::Piece::* field,
                   const parallel::Group& ranks,
                   const std::function<void(const FileTensor&, const Tensor&)>& visit) {
  // All goes through host memory, where it is wanted, so the first rank's device needs no room.
  // A rank may hold nothing but padding.
  const Tensor nothing =
      at::empty({0}, pieces.empty() ? at::kFloat : pieces[0].values.scalar_type());
  for (const nn::NamedParameter& parameter : in_file_order(model)) {
    const auto piece = std::ranges::find_if(pieces, [&](const nn::Piece& candidate) {
      return candidate.parameter.slot == parameter.slot && candidate.is_first_copy;
    });
    const bool has_piece = piece != pieces.end();
    const Place mine = has_piece ? Place::of(*piece) : Place();
    const std::vector<Place> places = gather_places(mine, ranks);
    if (std::ranges::all_of(places, [](const Place& place) { return place.begin == place.end; }))
      continue;  // The caller has left its pieces out.
    for (const FileTensor& tensor : tensors_of(parameter)) {
      const auto [in_piece, in_tensor, count] = mine.overlap(tensor);
      std::vector<int64_t> send(ranks.size());
      std::vector<int64_t> receive(ranks.size());
      send[0] = count;
      for (size_t r = 0; r < places.size() && ranks.rank() == 0; ++r)
        receive[r] = places[r].overlap(tensor).count;
      const Tensor received = ranks.all_to_all(
          has_piece ? ((*piece).*field).narrow(0, in_piece, count).cpu() : nothing, send, receive);
      if (ranks.rank() == 0)
        visit(tensor,
              assemble(received, receive, places, tensor.sizes, parameter.slot->split_dim()));
    }
  }
}

}  // namespace switchyard::models
