#include "formats/npy.h"
#include "formats/npy_layout.h"
#include "formats/safetensors.h"
#include "tests/support.h"

namespace switchyard::test {
namespace {

std::string bytes_in(const fs::path& path) { return std::string(MappedFile(path).bytes()); }

std::string safetensors_with(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\0');
}

TEST(Safetensors, RoundTripsEveryShapeAndType) {
  const Scratch scratch;
  const std::map<std::string, Tensor> tensors = {{"a", at::randn({3}).to(at::kBFloat16)},
                                                 {"b", at::randn({4, 5}).t()},
                                                 {"empty", at::empty({0, 2})},
                                                 {"scalar", at::scalar_tensor(7, at::kLong)},
                                                 {"z", at::randn({1}).to(at::kHalf)}};
  formats::write_safetensors(scratch / "t", tensors);
  const auto read = formats::read_safetensors(scratch / "t");
  ASSERT_EQ(read.size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_TRUE(close(read.at(name), tensor, 0)) << name;
}

TEST(Safetensors, EveryTruncationIsRejected) {
  const Scratch scratch;
  formats::write_safetensors(scratch / "t", {{"w", at::randn({2, 3})}});
  const std::string whole = bytes_in(scratch / "t");
  for (size_t size = 0; size < whole.size(); ++size) {
    const fs::path cut = scratch.write("cut", whole.substr(0, size));
    EXPECT_THAT(rejection([&] { formats::read_safetensors(cut); }), HasSubstr("truncated")) << size;
  }
}

TEST(Safetensors, ALyingHeaderIsRejected) {
  const Scratch scratch;
  const std::pair<const char*, const char*> cases[] = {
      {R"({"w":{"dtype":"F32","shape":[3],"data_offsets":[0,8]}})", "needs 12"},
      {R"({"w":{"dtype":"F32","shape":[-1],"data_offsets":[0,8]}})", "natural number"},
      {R"({"w":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})",
       "impossibly large"},
      {R"({"w":{"dtype":"C64","shape":[1],"data_offsets":[0,8]}})", "C64"},
      {R"({"w":{"dtype":"U8","shape":[4],"data_offsets":[4,8]}})", "w starts at byte"},
      {R"({"v":{"dtype":"U8","shape":[8],"data_offsets":[0,8]},
           "w":{"dtype":"U8","shape":[4],"data_offsets":[4,8]}})",
       "w starts at byte"},
      {R"({"w":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}})", "4 bytes after its last"},
      {R"({"w":3})", "lacks a dtype"},
      {"[]", "JSON object"}};
  for (const auto& [header, message] : cases) {
    const fs::path path = scratch.write("t", safetensors_with(header, 8));
    EXPECT_THAT(rejection([&] { formats::read_safetensors(path); }), HasSubstr(message));
  }
}

TEST(Npy, ReadsEveryIntegerTypeAndNamesWhatIsWrong) {
  const Scratch scratch;
  for (const auto dtype : {at::kByte, at::kShort, at::kUInt16, at::kUInt32, at::kLong, at::kInt}) {
    formats::write_npy(scratch / "t.npy", at::arange(100).to(dtype));
    EXPECT_TRUE(formats::read_npy(scratch / "t.npy").to(at::kLong).equal(at::arange(100)));
  }
  const std::string whole = bytes_in(scratch / "t.npy");
  const auto edited = [&](std::string_view from, std::string_view to) {
    return std::string(whole).replace(whole.find(from), from.size(), to);
  };
  const std::pair<std::string, const char*> cases[] = {
      {edited("<i4", "<f4"), "must be little-endian integers"},
      {edited("<i4", ">i4"), "must be little-endian integers"},
      {edited("(100,), }", "(10,10),}"), "must be a 1-D array"},
      {whole.substr(0, whole.size() - 4), "99 of its 100 values"},
      {whole + whole, "one array per file"},
      {whole + "x", "data after its 100 values"},
      {whole.substr(0, 50), "truncated"},
      {"1 2 3 4 5 6 7 8", "not a NumPy array"}};
  for (const auto& [bytes, message] : cases) {
    const fs::path path = scratch.write("bad.npy", bytes);
    EXPECT_THAT(rejection([&] { formats::read_npy(path); }), HasSubstr(message));
  }
}

TEST(Npy, AStreamedFileAppearsWholeOrNotAtAll) {
  const Scratch scratch;
  const fs::path path = scratch / "t.npy";
  formats::NpyWriter(path, 10).append(std::vector<int32_t>{1, 2});
  EXPECT_TRUE(fs::is_empty(scratch / ""));
  for (const auto& [size, dtype] : {std::pair(65'536, at::kUInt16), {65'537, at::kInt}}) {
    formats::NpyWriter writer(path, size);
    const Tensor ids = at::arange(size, at::kInt);
    for (int i = 0; i < 20; ++i) writer.append({ids.const_data_ptr<int32_t>(), size_t(size)});
    EXPECT_FALSE(fs::exists(path));
    writer.finish();
    EXPECT_TRUE(formats::read_npy(path).equal(ids.repeat(20).to(dtype)));
    fs::remove(path);
  }
}

}  // namespace
}  // namespace switchyard::test
