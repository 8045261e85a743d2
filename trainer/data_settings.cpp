#include "trainer/data_settings.h"

#include "base/error.h"

namespace switchyard::trainer {

void DataSettings::declare(Options& options) {
  options
      .add("train", train,
           "Files, globs or folders: text or JSON (plain, .gz or .zst), Parquet, or token ids as a "
           "1-D .npy or Megatron's .bin. {path: GLOB, weight: W} gives a share of the samples.")
      .with_keys({"path", "weight"})
      .at_least(0)
      .at_most(1e18);
  options.add("validation", validation, "The same without weights, to validate on.");
  options.add("tokenizer", tokenizer,
              "A tokenizer.json, its folder, or `bytes`. If unset, the model's, or bytes for "
              "random weights.");
  options.add("text_field", text_field, "The field of a record that holds its text.");
  options
      .add("chat_template", chat_template,
           "How chat turns are written: a built-in name such as chatml, a .jinja file, a model to "
           "take the template from, or per role its text around {content}. If unset, the model's.")
      .with_keys({"name", "file", "system", "user", "assistant", "tool"})
      .or_text("name");
  options
      .add("isolate_documents", isolate_documents,
           "Whether attention and positions start anew with each document; auto is true for chat "
           "and completion records.")
      .one_of({"auto", "true", "false"});
  options.add("cache_dir", cache_dir,
              "Where tokenized text is kept; if unset, SWITCHYARD_TOKEN_CACHE or "
              "~/.cache/switchyard/tokens.");
  options.add("shuffle", shuffle, "Visit the sequences in a new order on each pass.");
}

void DataSettings::check() const { require(!train.empty(), "the job has no data: set data.train"); }

}  // namespace switchyard::trainer
