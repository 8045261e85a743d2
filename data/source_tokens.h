#pragma once

#include "data/cache.h"
#include "data/corpus_settings.h"
#include "data/vocabulary.h"

namespace switchyard::data {

struct SourceTokens {
  TokenStream documents;
  TokenStream examples;  // From chat and completion records.
};

// Opens each source's files, and tokenises or checks those that the cache does not know. `key`
// names the option that they came from, for progress.
std::vector<SourceTokens> read_sources(std::span<const Source> sources,
                                       const Vocabulary& vocabulary, const CorpusSettings& settings,
                                       Cache& cache, const std::string& key);

}  // namespace switchyard::data
