// Seeing a run: its profile and its report.
#include "base/text.h"
#include "models/model_size.h"
#include "tests/launch/jobs.h"
#include "trainer/metrics/html_report.h"
#include "trainer/metrics/kernel_trace.h"

namespace switchyard::test {
namespace {

// The tokens and the operations of a logged step.
std::pair<double, double> work_in(const nlohmann::json& row) {
  const double seconds = row["step_seconds"];
  return {row["tokens_per_second"].get<double>() * seconds,
          row["tflops"].get<double>() * 1e12 * seconds};
}

TEST(Throughput, LeavesOutPaddingAndFrozenWeightsOnAnyLayout) {
  const Scratch scratch;
  // Each sequence of 16 has room for one record, of 11 tokens and 4 labels.
  std::string records;
  for (int i = 0; i < 32; ++i)
    records += R"({"input_ids": [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],)"
               R"( "labels": [-100, -100, -100, -100, -100, -100, -100, 8, 9, 10, 11]})"
               "\n";
  scratch.write("records.jsonl", records);
  const Words flags{"--data.train=" + (scratch / "records.jsonl").string(),
                    "--training={steps: 3, seq_len: 16, global_batch_size: 4}",
                    "--optimizer.freeze=[embed_tokens, layers.0]", "--metrics.log_freq=3",
                    "--compile.enable=false"};
  const auto freezes = [](const std::string& name) {
    return name.starts_with("model.embed_tokens") || name.starts_with("model.layers.0");
  };
  const double flops = models::FlopCounter(models::parse_model_config(tiny_config()), freezes)
                           .count({at::full({11}, 4, at::kDouble), 4 * 4});
  for (const char* axis : {"expert", "pipeline"}) {
    const auto [status, output] = run_process(
        Words{program(), "launch", "--nproc-per-node=2", "train", write_tiny_job(scratch),
              fmt::format("--parallelism.{}_parallel_degree=2", axis), "--job.dump_folder",
              scratch / axis} +
        flags);
    ASSERT_EQ(status, 0) << output;
    for (const nlohmann::json& row : read_json_lines(scratch / axis / "metrics.jsonl")) {
      EXPECT_NEAR(work_in(row).first, 4 * 11, 1e-6) << axis;
      EXPECT_NEAR(work_in(row).second, flops, 1) << axis;
      EXPECT_LT(row["mfu"], 1);
    }
  }
}

TEST(Profiling, TracesEachRankAndLeavesTheLossesAlone) {
  const Scratch scratch;
  const Words train{program(),
                    "launch",
                    "--nproc-per-node=2",
                    "train",
                    write_tiny_job(scratch),
                    "--parallelism.expert_parallel_degree=2"};
  ASSERT_EQ(run_process(train + Words{"--job.dump_folder", scratch / "plain"}).status, 0);
  EXPECT_THAT(
      run_process(train + Words{"--profiling={enable_profiling: true, profile_freq: 3}"}).output,
      AllOf(HasSubstr("Operators, per step"), HasSubstr("switchyard::mm"),
            HasSubstr("Collectives, per step")));
  EXPECT_EQ(read_json_lines(scratch / "out/metrics.jsonl").back()["loss"],
            read_json_lines(scratch / "plain/metrics.jsonl").back()["loss"]);

  const nlohmann::json events =
      read_json_object(scratch / "out/profile_traces/iteration_3/rank1_trace.json")["traceEvents"];
  ASSERT_EQ(events.at(0)["name"], "step 3");
  double inside = 0;
  for (const nlohmann::json& event : events) {
    EXPECT_EQ(event["ph"], "X");
    if (event["cat"] != "step") inside += event["dur"].get<double>();
  }
  EXPECT_GT(inside, 0);
  EXPECT_LE(inside, events[0]["dur"].get<double>()) << "no time is counted twice";
}

TEST(Profiling, AKernelTraceMayFollowOneThatWasDropped) {
  const Scratch scratch;
  {
    const trainer::KernelTrace dropped;
  }
  trainer::KernelTrace().save(scratch / "kernels.json");
  EXPECT_TRUE(read_json_object(scratch / "kernels.json")["traceEvents"].is_array());
}

TEST(Report, OverlaysRunsAndKeepsTheirTextAsText) {
  const Scratch scratch;
  const std::string name = "<img src=x>\"&";
  scratch.write(name + "/metrics.jsonl", R"({"step": 1, "loss": 3, "expert_load": [[], [3, 1]]}
{"step": 2, "loss": null, "expert_load": "none", "peak_rss_mb": "<img>"}
{"step": 3, "lo)");
  scratch.write(name + "/compile.json",
                R"({"regions": [{"name": "<img>", "recompiles": [{"reason": "a <img b"}]}, 7]})");
  scratch.write("other/metrics.jsonl", R"({"step": 1, "loss": 1e-20, "peak_gpu_mb": 4321.4})");
  scratch.write("other/quantized/quantize.json", R"({"blocks": [{"loss": 1, "rtn_loss": 2}]})");
  const std::string page = trainer::report_page(std::vector{scratch / name, scratch / "other"});
  EXPECT_EQ(occurrences(page, "<img"), 0);
  EXPECT_EQ(occurrences(page, "<polyline"), 4);
  EXPECT_EQ(occurrences(page, "nan,") + occurrences(page, "inf,"), 0);
  EXPECT_THAT(page, AllOf(HasSubstr("a &#60;img b"), HasSubstr("layer 1, expert 0: 1.50")));
  EXPECT_THAT(page, HasSubstr("4,321 on a GPU"));
  EXPECT_THAT(rejection([&] { trainer::report_page(std::vector{scratch / "absent"}); }),
              HasSubstr("not a run's folder"));
}

}  // namespace
}  // namespace switchyard::test
