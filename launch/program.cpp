#include "launch/program.h"

#include "base/error.h"
#include "base/log.h"
#include "base/stderr.h"
#include "base/stop_signals.h"
#include "base/terminal.h"
#include "base/text.h"
#include "kernels/allocator.h"
#include "launch/commands.h"
#include "launch/environment.h"
#include "parallel/backends/device_fabric.h"
#include "parallel/bootstrap/placement.h"
#include "parallel/world.h"

namespace switchyard::launch {
namespace {

struct Command {
  std::string_view name;
  std::string_view usage;
  std::string_view purpose;
  void (*run)(Arguments, parallel::World&);  // Null for launch, which joins no job.
  std::string (*options)();
};

constexpr Command kCommands[] = {
    {"train", "JOB.yaml [--section.key VALUE]...",
     "Train a model, and quantize it if the job says so.", train, train_options},
    {"launch", "--nproc-per-node N [torchrun's flags] train|quantize|verify ...",
     "Run a command on several ranks, of this machine or of several.", nullptr, launch_options},
    {"verify", "JOB.yaml [--section.key VALUE]...",
     "Compare a few steps on the job's layout with one eager process.", verify, train_options},
    {"quantize", "--model DIR [--dataset FILE] --output_dir DIR [flags]",
     "Quantize a model with AutoRound.", quantize, quantize_options},
    {"eval", "--model DIR --dataset FILE [--seqlen N] [--reference DIR] [--json]",
     "Measure loss, perplexity and KL.", eval, eval_options},
    {"generate", "--model DIR --prompt TEXT [--chat] [--max-new-tokens N] [--temperature T]",
     "Continue a text.", generate, generate_options},
    {"tokenize",
     "--tokenizer DIR_OR_FILE --output OUT.npy [--no-special-tokens] [--overwrite] INPUT...",
     "Write the token ids of texts.", tokenize, tokenize_options},
    {"prepare", "JOB.yaml [--show N] [--section.key VALUE]...",
     "Tokenize a job's data ahead of time, and show what is scored.", prepare, prepare_options},
    {"export", "CHECKPOINT --output_dir DIR [--dtype TYPE] [--overwrite]",
     "Turn a checkpoint into a Hugging Face folder.", export_checkpoint, export_options},
    {"plan", "JOB.yaml [--world-size N] [--json] [--section.key VALUE]...",
     "Predict a job's memory and traffic, and list the layouts that fit.", plan, plan_options},
    {"report", "RUN_FOLDER... [--output FILE.html] [--overwrite]",
     "Chart some runs on one HTML page.", report, report_options},
};

std::string overview() {
  std::string text = "Switchyard trains and quantizes mixture-of-experts language models.\n\n";
  for (const Command& command : kCommands) {
    text +=
        fmt::format("  switchyard {} {}\n      {}\n", command.name, command.usage, command.purpose);
  }
  return text +
         "\n`switchyard COMMAND --help` lists a command's options. In their names, - and _ are the "
         "same.\n";
}

[[noreturn]] void reject_command(const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : kCommands) names.emplace_back(command.name);
  throw JobError(
      fmt::format("unknown command '{}'; the nearest is '{}'", name, nearest(name, names)),
      kBadInputStatus);
}

bool is_help(const std::string& word) { return word == "--help" || word == "-h"; }

void dispatch(Arguments arguments, parallel::World& world) {
  const auto show = [&](const std::string& text) {
    if (world.rank() == 0) fmt::print("{}", text);
  };
  if (arguments.empty()) {
    log::write_verbatim(overview());
    throw JobError("no command given", kBadInputStatus);
  }
  if (is_help(arguments[0]) || arguments[0] == "help") return show(overview());
  if (arguments[0] == "--version") return show(version());

  const auto* command = std::ranges::find(kCommands, arguments[0], &Command::name);
  if (command == std::end(kCommands)) reject_command(arguments[0]);
  if (const auto help = std::ranges::find_if(arguments, is_help); help != arguments.end()) {
    for (const Command& launched : kCommands) {
      if (arguments[0] == "launch" && std::find(arguments.begin() + 1, help, launched.name) != help)
        command = &launched;
    }
    return show(fmt::format("switchyard {} {}\n\n{}\n\n{}", command->name, command->usage,
                            command->purpose, command->options()));
  }
  command->run(arguments.subspan(1), world);
}

int run(Arguments arguments) {
  if (!arguments.empty() && arguments[0] == "launch" && std::ranges::none_of(arguments, is_help)) {
    return launch(arguments.subspan(1));
  }
  const parallel::Placement place = parallel::find_placement();
  log::set_rank(place.speaks ? 0 : place.rank);  // Each node says whom it waits for.
  parallel::World world(seconds_to_join(arguments));
  log::set_rank(world.rank());
  kernels::install_caching_allocator();
  try {
    dispatch(arguments, world);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
    return 0;
  } catch (const JobError& error) {
    const std::string label =
        error.status() == kSavedStatus ? "" : terminal::paint(terminal::Color::kRed, "error: ");
    if (place.speaks) print_verbatim_to_stderr(label + terminal::printable(error.what()) + "\n");
    return error.status();
  } catch (const std::exception& error) {
    const std::string who = world.size() > 1 ? fmt::format(" on rank {}", world.rank()) : "";
    print_to_stderr("error{}: {}\n", who, parallel::cause_of(error));
    world.abort(1);
  }
}

}  // namespace

int run_program(int argc, char** argv) {
  try {
    prepare_process();
    return run(with_enough_ranks({argv + 1, argv + argc}));
  } catch (const std::exception& error) {  // This process could not start or join its job.
    const bool is_bad_input = dynamic_cast<const InputError*>(&error) != nullptr;
    print_to_stderr("error: {}\n", is_bad_input ? error.what() : first_line(error));
    return is_bad_input ? kBadInputStatus : 1;
  }
}

}  // namespace switchyard::launch
