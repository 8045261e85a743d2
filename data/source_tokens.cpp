#include "data/source_tokens.h"

#include "base/error.h"
#include "base/log.h"
#include "data/id_file.h"
#include "data/text_entry.h"

namespace switchyard::data {
namespace {

struct Piece {
  size_t source;
  std::shared_ptr<IdFile> ids;  // One of these two.
  std::unique_ptr<TextEntry> text;
};

}  // namespace

std::vector<SourceTokens> read_sources(std::span<const Source> sources,
                                       const Vocabulary& vocabulary, const CorpusSettings& settings,
                                       Cache& cache, const std::string& key) {
  require(vocabulary.size <= kIdMask, "vocab_size = {} is over the limit of {}", vocabulary.size,
          kIdMask);
  std::vector<Piece> pieces;
  for (size_t source = 0; source < sources.size(); ++source) {
    const DataFiles found = find_data_files(sources[source].patterns);
    found.warn_of_those_left_out();
    if (settings.isolate_documents == true && !vocabulary.end_token &&
        std::ranges::count(found.files, DataFile::Kind::kNpy, &DataFile::kind) > 0) {
      log::warn("the model has no eos_token_id, so each .npy of {} is one document", key);
    }
    for (std::span files = found.files; !files.empty();) {
      const size_t count = files_in_entry(files);
      Piece& piece = pieces.emplace_back(Piece{source});
      if (files[0].holds_ids()) {
        piece.ids = std::make_shared<IdFile>(files[0], vocabulary);
      } else {
        const Tokenizing how{vocabulary.frame(), settings.text_field, settings.chunk_bytes};
        piece.text = std::make_unique<TextEntry>(files.first(count), vocabulary, how,
                                                 settings.save_seconds, cache);
      }
      files = files.subspan(count);
    }
  }

  std::vector<Cache::Task> tasks;
  tasks.reserve(pieces.size());
  for (const auto& [source, ids, text] : pieces) {
    tasks.push_back(ids ? ids->scanning(cache) : text->hashing());
  }
  cache.complete("reading " + key, std::exchange(tasks, {}));
  for (const Piece& piece : pieces) {
    if (piece.text) tasks.push_back(piece.text->tokenizing());
  }
  cache.complete("tokenizing " + key, std::move(tasks), /*is_notable=*/true);

  std::vector<SourceTokens> tokens(sources.size());
  for (const auto& [source, ids, text] : pieces) {
    if (ids) {
      tokens[source].documents.append(ids, ids->digest());
    } else {
      tokens[source].documents.append(text->documents());
      tokens[source].examples.append(text->examples());
    }
  }
  return tokens;
}

}  // namespace switchyard::data
