// The real mla-client against the real server. numpy writes the inputs and judges the outputs.
#include <atomic>
#include <csignal>
#include <future>

#include "tests/client/served.h"

namespace mla {
namespace {

using testing::HasSubstr;

// The inputs hold only values that are exact in bf16 and float16, so the service's bounds apply.
constexpr const char* kPrelude = R"(
generator = np.random.default_rng(1)
def save(name, shape, dtype="f4", order="C"):
    values = np.round(generator.normal(size=shape) * 16) / 16
    np.save(name, values.astype(dtype, order=order))

def check(bound=0.006, paths=None):
    q, rows, out, lse = (np.load(n + ".npy").astype(float) for n in ("q", "rows", "out", "lse"))
    assert out.shape == q.shape[:-1] + (512,) and lse.shape == q.shape[:-1], (out.shape, lse.shape)
    q, out, lse = (a[(None,) * (4 - q.ndim)] for a in (q, out, lse))
    rows = rows.reshape(len(q), -1, 576)
    for b, t in np.ndindex(q.shape[:2]):
        seen = rows[b, : max(0, rows.shape[1] - (q.shape[1] - 1 - t))]
        if paths:
            history = rows.shape[1] - q.shape[1]
            seen = rows[b, [*range(history), *(history + token for token in paths[t])]]
        if len(seen) == 0:
            assert (out[b, t] == 0).all() and (lse[b, t] == -np.inf).all()
            continue
        weights = np.exp(0.1 * q[b, t] @ seen.T)
        right = weights @ seen[:, :512] / weights.sum(1, keepdims=True)
        error = np.linalg.norm(out[b, t] - right, axis=1) / np.linalg.norm(right, axis=1)
        assert (error <= bound).all(), (b, t, error)
        assert np.allclose(lse[b, t], np.log(weights.sum(1)), rtol=0.001, atol=0.01)
)";

class CommandTest : public Served {
 protected:
  static std::vector<std::string> Decode(const std::string& output = "out.npy",
                                         const std::string& scale = "0.1") {
    return {"decode",        "--query=q.npy",      "--rows=rows.npy",
            "--lse=lse.npy", "--output=" + output, "--softmax-scale=" + scale};
  }

  Outcome Call(const std::vector<std::string>& words, const std::string& target = "") const {
    return Finish(Spawn(Command(target.empty() ? server_->address() : target, words)));
  }

  // Each argument is what follows the name in a call of save().
  void Save(const std::string& query, const std::string& rows) const {
    ASSERT_TRUE(Python(kPrelude + ("save('q', " + query + ")\nsave('rows', " + rows + ")")));
  }

  void ExpectRightAnswer(const std::string& query, const std::string& rows,
                         const std::string& target = "") const {
    SCOPED_TRACE(query + " over " + rows);
    Save(query, rows);
    const Outcome outcome = Call(Decode(), target);
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
    EXPECT_TRUE(Python(kPrelude + std::string("check()")));
  }

  void ExpectFailure(const std::vector<std::string>& words, const std::string& message,
                     const std::string& target = "") const {
    const Outcome outcome = Call(words, target);
    EXPECT_EQ(outcome.exit_code, 1);
    EXPECT_EQ(outcome.out, "");
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
};

TEST_F(CommandTest, InfoShowsTheServer) {
  EXPECT_THAT(Call({"info"}).out, testing::ContainsRegex("kv_format +bf16\n"));
  WriteFile("info.json", Call({"info", "--json"}).out);
  EXPECT_TRUE(Python("import json; assert json.load(open('info.json'))['max_heads'] == 128"));
}

TEST_F(CommandTest, MistakesInFlagsAreUsageErrors) {
  const std::vector<std::string> mistakes[] = {{},
                                               {"inf"},
                                               {"drain", "--wait", "--resume"},
                                               {"bench", "--calls=0"},
                                               {"bench", "--calls="},
                                               {"bench", "--calls=1", "--tokens=1"},
                                               {"decode", "--query=q", "--rows=r", "--output=o"}};
  for (const auto& words : mistakes) EXPECT_EQ(Call(words).exit_code, 2);
}

TEST_F(CommandTest, VariablesSetFlagsUnlessTheCommandLineDoes) {
  const std::string target = server_->address();
  const auto run = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"env", "MLA_JSON=1", "MLA_HEADS=many", "MLA_TLS=false"});
    return Finish(Spawn(words));
  };
  const std::string program = Command("", {})[0];
  EXPECT_THAT(run({"MLA_TARGET=" + target, program, "info"}).out, testing::StartsWith("{"));
  EXPECT_EQ(run({"MLA_TARGET=unix:absent", program, "info", "--target=" + target}).exit_code, 0);
  EXPECT_EQ(run({"MLA_TARGET=unix:absent", program, "--target=" + target, "info"}).exit_code, 0);
  const Outcome mistake = run(Command(target, {"bench"}));
  EXPECT_EQ(mistake.exit_code, 2);
  EXPECT_THAT(mistake.err, HasSubstr("MLA_HEADS"));
}

TEST_F(CommandTest, AFlagWinsOverTheVariableOfOneThatItExcludes) {
  const auto run = [&](const std::vector<std::string>& words) {
    std::vector<std::string> command = Command(server_->address(), words);
    command.insert(command.begin(), {"env", "MLA_CALLS=2", "MLA_TOKENS=3", "MLA_WAIT=1",
                                     "MLA_RESUME=1", "MLA_KV_LEN=9"});
    return Finish(Spawn(command));
  };
  EXPECT_THAT(run({"bench", "--tokens=4"}).out, testing::ContainsRegex("total_calls +4\n"));
  EXPECT_THAT(run({"bench", "--calls", "5"}).out, testing::ContainsRegex("total_calls +5\n"));
  EXPECT_THAT(run({"drain", "--wait"}).out, testing::ContainsRegex("draining +true"));
  EXPECT_THAT(run({"drain", "--resume"}).out, testing::ContainsRegex("draining +false"));
  for (const char* command : {"bench", "drain"}) {
    EXPECT_THAT(run({command}).err, testing::ContainsRegex("excludes.*MLA_(CALLS|WAIT)"));
  }
}

TEST_F(CommandTest, AnEmptyValueDoesNotSwallowTheNextFlag) {
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  EXPECT_THAT(Call({"list", "--prefix=", "--json"}).out, HasSubstr(R"("sequence_id":"a")"));
}

TEST_F(CommandTest, DrainWaitsForTheLastSequenceAndHealthShowsIt) {
  const auto start_waiting = [&] {
    const pid_t child = Spawn(Command(server_->address(), {"drain", "--wait"}));
    EXPECT_TRUE(Eventually([&] { return ErrorsSoFar() == "sequences left: 1\n"; }));
    return child;
  };
  ASSERT_TRUE(client_->CreateSequence("a").ok());
  pid_t waiter = start_waiting();
  EXPECT_EQ(client_->Resume().value(), 1);
  EXPECT_THAT(Finish(waiter).err, HasSubstr("ABORTED: the server is no longer draining"));

  waiter = start_waiting();
  EXPECT_TRUE(client_->ReleaseSequence("a").ok());
  EXPECT_EQ(Finish(waiter).exit_code, 0);
  EXPECT_THAT(Call({"info"}).out, testing::ContainsRegex("sequences +0\ndraining +true\n"));
  EXPECT_EQ(Call({"health"}).out, "SERVING\n");
  const Outcome refusing = Call({"health", "--service=accepting"});
  EXPECT_EQ(refusing.exit_code, 1);
  EXPECT_EQ(refusing.out, "NOT_SERVING\n");
  EXPECT_EQ(Call({"drain", "--resume"}).exit_code, 0);
  EXPECT_EQ(Call({"health", "--service=accepting"}).exit_code, 0);
  ExpectFailure({"health", "--service=other"}, "NOT_FOUND");
}

TEST_F(CommandTest, ListShowsEveryPageAndEscapesIds) {
  for (int i = 0; i < 1001; ++i) ASSERT_TRUE(client_->CreateSequence(std::to_string(i)).ok());
  const std::string odd = "odd\n\x1b[2J\u009b";
  ASSERT_TRUE(client_->CreateSequence(odd).ok());
  ASSERT_TRUE(client_->ReservePages(odd, 65).ok());
  EXPECT_THAT(Call({"list", "--prefix=od"}).out,
              testing::MatchesRegex("[a-z_ ]+\n +0 +2 +[0-9.]+  "
                                    R"("odd\\n\\u001b\[2J\\u009b")"
                                    "  2\n"));
  WriteFile("list.json", Call({"list", "--json"}).out);
  EXPECT_TRUE(Python(R"(
import json
ids = [s["sequence_id"] for s in json.load(open("list.json", "rb"))["sequences"]]
assert ids == sorted(map(str, range(1001))) + ["odd\n\x1b[2J\x9b"], ids
)"));
  EXPECT_TRUE(client_->ReleaseSequence(odd).ok());
}

TEST_F(CommandTest, ReleaseFreesOnlyWhatIsChosen) {
  v1::CreateSequenceRequest owned;
  owned.set_owner(7);
  for (const char* id : {"a", "ab", "b1", "b2", "-c", "d", "e"}) {
    owned.set_sequence_id(id);
    ASSERT_TRUE(client_->CreateSequence(owned).ok());
    ASSERT_TRUE(client_->ReservePages(id, 1).ok());
  }
  const auto left = [&] {
    std::string ids;
    const v1::ListSequencesResponse listing = client_->ListSequences({}).value();
    for (const auto& sequence : listing.sequences()) ids += sequence.sequence_id() + " ";
    return ids;
  };
  const auto release = [&](std::vector<std::string> words) {
    words.insert(words.begin(), {"env", "MLA_PREFIX=a", "MLA_ALL=1", "MLA_IDS=d",
                                 Command("", {})[0], "release", "--target=" + server_->address()});
    return Finish(Spawn(words));
  };
  const std::vector<std::string> mistakes[] = {{},
                                               {"--prefix="},
                                               {"--idle-seconds="},
                                               {"--idle-seconds=0"},
                                               {"--all=false"},
                                               {"a", "--all"}};
  for (const auto& words : mistakes) EXPECT_EQ(release(words).exit_code, 2);
  ExpectFailure({"release", "a", "b"}, R"(there is no sequence "b", so none was released)");
  ExpectFailure({"release", ""}, R"(there is no sequence "")");
  EXPECT_THAT(release({"--all", "--dry-run"}).out, HasSubstr(R"("ab")"));
  EXPECT_EQ(release({"--idle-seconds=3600", "--json"}).out, "{\"sequences\":[]}\n");
  EXPECT_EQ(left(), "-c a ab b1 b2 d e ");

  EXPECT_THAT(release({"--json", "--", "a", "-c", "a"}).out, HasSubstr(R"("sequence_id":"-c")"));
  EXPECT_EQ(release({"--prefix=b"}).exit_code, 0);
  EXPECT_EQ(left(), "ab d e ");
  std::this_thread::sleep_for(std::chrono::seconds(1));
  EXPECT_EQ(release({"--prefix=d", "--idle-seconds=1"}).exit_code, 0);
  EXPECT_EQ(left(), "ab e ");
  EXPECT_EQ(release({"--all"}).exit_code, 0);
  EXPECT_EQ(left(), "");
}

TEST_F(CommandTest, AnAbsentServerIsNamedAtOnce) {
  Save("(1, 576)", "(1, 576)");
  for (std::vector<std::string> words : {Decode(), {"info"}, {"bench"}, {"health"}}) {
    words.emplace_back("--connect-timeout-ms=3600000");  // A refusal must not wait for this.
    ExpectFailure(words, "UNAVAILABLE: cannot reach a server at unix:absent", "unix:absent");
  }
}

TEST_F(CommandTest, DecodesEveryShapeAndLayout) {
  ExpectRightAnswer("(16, 576), 'f2'", "(70, 576), 'f2', 'F'");
  ExpectRightAnswer("(3, 9, 576), '>f8', 'F'", "(70, 1, 576), '>f4'");
  ExpectRightAnswer("(2, 1, 576)", "(1, 5, 576), 'f8'");
  ExpectRightAnswer("(3, 2, 4, 576), 'f4', 'F'", "(3, 9, 1, 576), 'f8', 'F'");
  ExpectRightAnswer("(2, 576)", "(0, 576)");
}

TEST_F(CommandTest, DecodesWithFloat32OutputsAndAtBf16Precision) {
  Save("(4, 576)", "(100, 576)");
  const auto decode_with = [&](const char* flag) {
    std::vector<std::string> words = Decode();
    words.emplace_back(flag);
    const Outcome outcome = Call(words);
    EXPECT_EQ(outcome.exit_code, 0) << outcome.err;
  };
  const std::string finer_than_bf16 = "(np.load('out.npy').view('u4') & 0xffff).any()";
  decode_with("--output-dtype=f32");
  EXPECT_TRUE(Python(kPrelude + ("check()\nassert " + finer_than_bf16)));
  decode_with("--precision=bf16");
  EXPECT_TRUE(Python(kPrelude + ("check(0.02)\nassert not " + finer_than_bf16)));
}

TEST_F(CommandTest, DecodesSafetensorsAndBfloat16) {
  if (!UsePythonWith("safetensors")) GTEST_SKIP() << "No safetensors: run scripts/test";
  const std::string prelude = kPrelude + std::string(R"(
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file
)");
  Save("(2, 3, 4, 576)", "(2, 70, 576)");
  ASSERT_TRUE(Python(prelude + R"(
q, rows = (np.load(name + ".npy").astype(bfloat16) for name in ("q", "rows"))
save_file({"query": q, "layer.0": rows, "layer.1": rows[:1]}, "in.safetensors")
np.save("bf16.npy", rows)
)"));
  const std::vector<std::string> runs[] = {
      {"--rows=in.safetensors", "--rows-tensor=layer.0", "--output=both.safetensors",
       "--lse=./both.safetensors"},
      {"--rows=bf16.npy", "--output=out.safetensors", "--lse=lse.safetensors",
       "--output-dtype=f32"}};
  for (std::vector<std::string> words : runs) {
    words.insert(words.begin(), {"decode", "--query=in.safetensors", "--softmax-scale=0.1"});
    const Outcome outcome = Call(words);
    ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  }
  EXPECT_TRUE(Python(prelude + R"(
apart = load_file("out.safetensors") | load_file("lse.safetensors")
for results, dtype in ((load_file("both.safetensors"), bfloat16), (apart, np.float32)):
    assert {name: array.dtype for name, array in results.items()} == {"output": dtype, "lse": "f4"}
    np.save("out", results["output"].astype("f4"))
    np.save("lse", results["lse"])
    check()
)"));
  ExpectFailure({"decode", "--query=in.safetensors", "--rows=rows.npy", "--output=in.safetensors",
                 "--softmax-scale=1"},
                "--output and --query are both");
}

TEST_F(CommandTest, DecodesADraftTree) {
  Save("(2, 4, 3, 576)", "(2, 7, 576)");
  std::vector<std::string> words = Decode();
  words.emplace_back("--parents=-1,0,-1,1");
  const Outcome outcome = Call(words);
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_TRUE(Python(kPrelude + std::string("check(paths=[[0], [0, 1], [2], [0, 1, 3]])")));
  words.back() = "--parents=-1,0";
  ExpectFailure(words, "--parents has 2 entries, expected one for each of the query's 4 tokens");
  words.back() = "--parents=-1,0,2,1";
  ExpectFailure(words, "gives token 2 the parent 2, expected -1 to 1");
}

TEST_F(CommandTest, DecodesLongFilesInPieces) {
  ExpectRightAnswer("(2, 576)", "(4000, 576)");
  ExpectRightAnswer("(37, 128, 576), 'f2'", "(33, 576)");
}

TEST_F(CommandTest, KeepsWithinASmallServersLimits) {
  std::atomic<int> calls = 0;
  Relay relay(*client_);
  relay.on_limits = [](v1::Limits& limits) {
    limits.set_max_message_bytes(50'000);
    limits.set_max_query_tokens(2);
    limits.set_max_items(2);
  };
  relay.on_decode = [&](auto&, auto&) { return ++calls, grpc::Status::OK; };
  ExpectRightAnswer("(11, 1, 576)", "(45, 576)", relay.address());
  EXPECT_EQ(calls, 3);
}

TEST_F(CommandTest, BadInputIsNamedAndDestroysNothing) {
  WriteFile("out.npy", "precious");
  const char* const cases[][3] = {
      {"(16, 500)", "(4, 576)", "q.npy: the query has shape (16, 500), expected (heads, width)"},
      {"(16, 512)", "(4, 576)", "the rows have shape (4, 576), expected (length, 512)"},
      {"(0, 16, 576)", "(4, 576)", "q.npy: the query has shape (0, 16, 576)"},
      {"(16, 576)", "(4, 2, 576)", "rows.npy: the rows have shape (4, 2, 576), expected (length,"},
      {"(2, 1, 16, 576)", "(3, 4, 576)", "shape (3, 4, 576), expected (2, length, 576)"},
      {"(129, 576)", "(4, 576)", "heads is 129, above the server's max_heads of 128"},
      {"(1, 576)", "(15000, 576), 'f2'", "RESOURCE_EXHAUSTED"}};
  for (const auto& [query, rows, message] : cases) {
    Save(query, rows);
    ExpectFailure(Decode(), message);
  }
  ExpectFailure(Decode("out.npy", "nan"), "--softmax-scale is nan");
  ExpectFailure(Decode("./rows.npy"), "--output and --rows are both");
  ExpectFailure(Decode("lse.npy"), "--lse and --output are both");
  ExpectFailure(Decode("absent/out.npy"), "cannot write absent/out.npy");
  std::filesystem::resize_file("rows.npy", 1000);
  ExpectFailure(Decode(), "rows.npy: the file is cut off: it has 1000 bytes");

  EXPECT_EQ(ReadFile("out.npy"), "precious");
  EXPECT_THAT(FileNames(), testing::UnorderedElementsAre("q.npy", "rows.npy", "out.npy"));
}

TEST_F(CommandTest, ASignalDuringACallReleasesEverything) {
  Save("(1, 576)", "(100, 576)");
  WriteFile("out.npy", "precious");
  for (const int signal : {SIGINT, SIGTERM}) {
    for (const std::vector<std::string>& words : {Decode(), {"bench", "--callers=3"}}) {
      std::promise<void> called;
      Relay relay(*client_);
      relay.on_decode = [&](grpc::ServerContext& context, auto&) {
        called.set_value();
        return Relay::HoldUntilCancelled(context);
      };
      const pid_t child = Spawn(Command(relay.address(), words));
      EXPECT_EQ(called.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
      kill(child, signal);
      EXPECT_EQ(Finish(child).exit_code, -signal);
    }
  }
  EXPECT_EQ(ReadFile("out.npy"), "precious");
  EXPECT_THAT(FileNames(), testing::UnorderedElementsAre("q.npy", "rows.npy", "out.npy"));
}

TEST_F(CommandTest, CtrlCAtAnyMomentLeavesNoSequence) {
  for (int moment = 0; moment < 12; ++moment) {
    const std::string transport = moment % 2 == 0 ? "--transport=unary" : "--transport=stream";
    const pid_t child =
        Spawn(Command(server_->address(), {"bench", transport, "--callers=2", "--batch=8",
                                           "--kv-len=64", "--calls=10000000"}));
    while (client_->GetInfo()->sequences() == 0 && ErrorsSoFar().empty()) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(50 << moment));
    kill(child, SIGINT);
    EXPECT_EQ(Finish(child).exit_code, -SIGINT);
    ASSERT_EQ(client_->GetInfo()->sequences(), 0);
  }
}

TEST_F(CommandTest, BenchRenewsItsLeasesWhileItPauses) {
  Relay relay(*client_);
  relay.on_info = [](v1::GetInfoResponse& info) { info.set_idle_lease_seconds(0.1); };
  const pid_t child = Spawn(Command(relay.address(), {"bench", "--kv-len=1", "--pause-ms=600000"}));
  EXPECT_TRUE(Eventually([&] { return relay.calls("Renew") >= 5; }));
  kill(child, SIGINT);
  EXPECT_EQ(Finish(child).exit_code, -SIGINT);
}

TEST_F(CommandTest, BenchReportsTheCallsThatItMade) {
  std::atomic<int> calls = 0;
  Relay relay(*client_);
  relay.on_decode = [&](auto&, auto&) {
    // The last call alone is slow, which p99 must show and p50 must not.
    if (++calls == 1 + 3 * (2 + 10)) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    return grpc::Status::OK;
  };
  const Outcome outcome = Call({"bench", "--callers=3", "--batch=2", "--kv-len=65", "--calls=10",
                                "--warmup-calls=2", "--query-tokens=2", "--heads=3", "--json"},
                               relay.address());
  ASSERT_EQ(outcome.exit_code, 0) << outcome.err;
  EXPECT_EQ(calls, 37);
  EXPECT_THAT(outcome.err, HasSubstr("timed calls: 30 of 30"));
  WriteFile("bench.json", outcome.out);
  EXPECT_TRUE(Python(R"(
import json
r = json.load(open("bench.json"))
assert 0 < r["p50_us"] < r["p99_us"] and 200_000 <= r["p99_us"] <= r["seconds"] * 1e6 + 2, r
assert abs(r["tokens_per_second"] * r["seconds"] - 30 * 2 * 2) < 1, r
assert 0 < r["checked_error"] <= 0.006, r
)"));
}

TEST_F(CommandTest, BenchGivesNoFiguresForAWrongOrFailingServer) {
  Relay wrong(*client_);
  wrong.on_decode = [](auto&, v1::DecodeResponse& response) {
    response.mutable_output()->mutable_data()->replace(0, 64, 64, '\0');
    return grpc::Status::OK;
  };
  ExpectFailure({"bench", "--kv-len=20"}, "the server's answer is wrong", wrong.address());
  ExpectFailure({"bench", "--listed-rows=20"}, "the server's answer is wrong", wrong.address());

  std::atomic<int> calls = 0;
  Relay failing(*client_);
  failing.on_decode = [&](auto&, auto&) {
    return ++calls == 60 ? grpc::Status(grpc::INTERNAL, "device lost") : grpc::Status::OK;
  };
  ExpectFailure({"bench", "--callers=4", "--kv-len=20"}, "INTERNAL: device lost",
                failing.address());
}

TEST_F(CommandTest, BenchRefusesALoadThatCannotFit) {
  ExpectFailure({"bench", "--batch=64", "--kv-len=8192"}, "is 8192, above the server's free_pages");
  ExpectFailure({"bench", "--batch=1000000"}, "--batch is 1000000, above the server's max_items");
  ExpectFailure({"bench", "--listed-rows=4097"}, "above the server's max_listed_rows");
  ExpectFailure({"bench", "--tokens=100000"}, "above the server's free_pages");
  ExpectFailure({"bench", "--transport=shm"}, "without --allow-shared-memory");
  ExpectFailure({"bench", "--kv-len=1", "--query-tokens=2"}, "--query-tokens is 2, above --kv-len");
}

}  // namespace
}  // namespace mla
