// The readers and writers of tensors against the real packages, and the safe replacement of files.
#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"
#include "client/cli/output_file.h"
#include "client/cli/tensor_file.h"
#include "tests/client/workspace.h"

namespace mla::cli {
namespace {

using NpyTest = Workspace;
using SafetensorsTest = Workspace;
using OutputFileTest = Workspace;
using testing::ElementsAre;
using testing::UnorderedElementsAre;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST_F(NpyTest, ReadsEveryLayoutThatNumpyWrites) {
  ASSERT_TRUE(Python(R"(
import itertools
values = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
values[0, 1, 2, :4] = np.nan, -np.inf, 6e-8, -0.0
for size, (name, order), layout, version in itertools.product(
        (2, 4, 8), (("le", "<"), ("be", ">")), "CF", (1, 2, 3)):
    array = values.astype(f"{order}f{size}", order=layout)
    stem = f"f{size}-{name}-{layout}-{version}"
    with open(stem + ".npy", "wb") as file:
        np.lib.format.write_array(file, array, version=(version, 0))
    array.astype("<f2" if size == 2 else "<f4").tofile(stem + ".raw")
)"));
  int files = 0;
  for (const std::string& name : FileNames()) {
    if (!name.ends_with(".npy")) continue;
    SCOPED_TRACE(name);
    ++files;
    const auto file = TensorFile::Open(name);
    ASSERT_TRUE(file.ok()) << file.status();
    EXPECT_THAT(file->shape(), ElementsAre(2, 3, 4, 5));
    EXPECT_EQ(file->type(), name.starts_with("f2") ? ValueType::kF16 : ValueType::kF32);
    EXPECT_EQ(file->ReadRows(0, 7).value() + file->ReadRows(7, 17).value(),
              ReadFile(std::filesystem::path(name).replace_extension("raw")));
    EXPECT_TRUE(absl::IsOutOfRange(file->ReadRows(7, 18).status()));
  }
  EXPECT_EQ(files, 36);
}

TEST_F(NpyTest, NamesWhatIsWrongWithAFile) {
  ASSERT_TRUE(Python(R"(
import os
np.save("int.npy", np.zeros(3, np.int64))
np.save("complex.npy", np.zeros(3, np.complex64))
np.save("object.npy", np.array([None]))
np.save("struct.npy", np.zeros(3, [("a", "f4")]))
np.savez("archive.npz", a=np.zeros(3))
np.save("huge.npy", np.array([[1.0, 2.0], [3.0, -1e300]]))
os.mkfifo("pipe")
open("empty", "w").close()
open("text", "w").write("1,2,3,4,5")
open("pointer", "w").write("version https://git-lfs.github.com/spec/v1")
np.save("raw.npy", np.zeros(3, "V2"))
with open("appended.npy", "wb") as file:
    np.save(file, np.zeros((2, 3)))
    np.save(file, np.zeros((1, 3)))
)"));
  const std::pair<const char*, const char*> cases[] = {
      {"int.npy", "dtype is '<i8', expected bfloat16, float16, float32 or float64"},
      {"complex.npy", "dtype is '<c8'"},
      {"object.npy", "dtype is '|O'"},
      {"struct.npy", "dtype is structured"},
      {"archive.npz", "this is a zip archive"},
      {"pipe", "not a regular file"},
      {".", "not a regular file"},
      {"empty", "the file is empty"},
      {"text", "this is neither a .npy nor a .safetensors file"},
      {"raw.npy", "dtype is '|V2', raw bytes"},
      {"appended.npy", "another array follows the one of shape (2, 3)"},
      {"pointer", "this is a Git LFS pointer"}};
  for (const auto& [name, message] : cases) {
    EXPECT_THAT(TensorFile::Open(name).status(),
                FailsWith(kInvalid, absl::StrCat(name, ": ", message)));
  }
  EXPECT_THAT(TensorFile::Open("absent").status(),
              FailsWith(absl::StatusCode::kNotFound, "absent"));
  EXPECT_THAT(TensorFile::Open("huge.npy")->ReadRows(0, 2).status(),
              FailsWith(kInvalid, "huge.npy: row 1 holds a value beyond float32's largest"));
}

TEST_F(NpyTest, NoticesACutAtEveryByte) {
  const std::string whole = Float32NpyHeader({2, 3}) + std::string(24, '\0');
  EXPECT_TRUE(ParseNpy(whole).ok());
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(ParseNpy(whole.substr(0, size)).status(),
                FailsWith(kInvalid, absl::StrCat("cut off: it has ", size, " bytes")));
  }
}

absl::Status ParseDictionary(const std::string& text, char version = 1) {
  const std::string lead = {version, 0, static_cast<char>(text.size()), 0};
  return ParseNpy("\x93NUMPY" + lead + text + std::string(64, '\0')).status();
}

TEST_F(NpyTest, ToleratesOtherWritersButNotNonsense) {
  EXPECT_TRUE(ParseDictionary(R"({"shape":(2L,3L),"fortran_order":True,"descr":"<f4"})").ok());
  const std::string start = "{'descr': '<f4', 'fortran_order': False, ";
  for (const char* end : {"}", "'shape': (-1, 2)}", "'shape': (2, 3", "'shape': (2.5,)}", "'shape",
                          "'shape': (99999999999999999999,)}", "'shape': (2,), 'more': 1}"}) {
    EXPECT_THAT(ParseDictionary(start + end), FailsWith(kInvalid, "malformed")) << end;
  }
  EXPECT_THAT(ParseDictionary(start + "'shape': (4294967296, 4294967296, 0)}"),
              FailsWith(kInvalid, "too large"));
  EXPECT_THAT(ParseDictionary("{}", 4), FailsWith(kInvalid, "version is 4.0"));
  EXPECT_THAT(ParseDictionary("\x1b[2J"), FailsWith(kInvalid, "\\x1b[2J"));
}

TEST_F(NpyTest, ReadsBfloat16AsMlDtypesSavesIt) {
  if (!UsePythonWith("ml_dtypes")) GTEST_SKIP() << "No ml_dtypes: run scripts/test";
  ASSERT_TRUE(Python(R"(
import ml_dtypes
values = np.random.default_rng(0).normal(size=(3, 5)).astype(ml_dtypes.bfloat16)
values.tofile("raw")
np.save("plain.npy", values)
np.save("fortran.npy", np.asfortranarray(values))
np.save("big.npy", values.view("u2").byteswap().view(values.dtype.newbyteorder(">")))
np.save("fp8.npy", values.astype(ml_dtypes.float8_e4m3fn))
)"));
  for (const char* name : {"plain.npy", "fortran.npy", "big.npy"}) {
    const TensorFile file = TensorFile::Open(name).value();
    EXPECT_EQ(file.type(), ValueType::kBf16);
    EXPECT_EQ(file.ReadRows(0, 3).value(), ReadFile("raw")) << name;
  }
  EXPECT_THAT(TensorFile::Open("fp8.npy").status(), FailsWith(kInvalid, "dtype is '<V1'"));
  EXPECT_THAT(TensorFile::Open("plain.npy", {"a", "rows"}).status(),
              FailsWith(kInvalid, "--rows-tensor is set, but a .npy file has no names"));
}

TEST_F(SafetensorsTest, ReadsWhatThePackageWrites) {
  if (!UsePythonWith("safetensors")) GTEST_SKIP() << "No safetensors: run scripts/test";
  ASSERT_TRUE(Python(R"(
import ml_dtypes
from safetensors.numpy import save, save_file
values = np.random.default_rng(0).normal(size=(2, 3, 5))
types = {"bf16": ml_dtypes.bfloat16, "f16": "f2", "f32": "f4", "rows": "f8"}
tensors = {name: values.astype(dtype) for name, dtype in types.items()}
for name, array in tensors.items():
    (array.astype("f4") if name == "rows" else array).tofile(name + ".raw")
others = {"ids": np.arange(3), "empty": np.zeros((0, 4)), "one": np.array(1.0), "\x1b[2J": values > 0}
save_file(tensors | others | {"z": values}, "many", metadata={"format": "np"})
# This header's length is 0x4b50, so the file starts with PK, as a zip archive does.
sizes = range(19100, 19280)
files = (save({"é": tensors["f16"]}, metadata={"note": "n" * size}) for size in sizes)
open("single", "wb").write(next(file for file in files if file.startswith(b"PK")))
)"));
  for (const std::string name : {"bf16", "f16", "f32", "rows"}) {
    const TensorFile file = TensorFile::Open("many", {name, "query"}).value();
    EXPECT_THAT(file.shape(), ElementsAre(2, 3, 5));
    EXPECT_EQ(file.type() == ValueType::kBf16, name == "bf16");
    EXPECT_EQ(file.ReadRows(0, 1).value() + file.ReadRows(1, 5).value(), ReadFile(name + ".raw"));
  }
  EXPECT_EQ(TensorFile::Open("many", {"", "rows"})->ReadRows(0, 6).value(), ReadFile("rows.raw"));
  EXPECT_EQ(TensorFile::Open("single", {"", "rows"})->ReadRows(0, 6).value(), ReadFile("f16.raw"));
  EXPECT_THAT(TensorFile::Open("many", {"empty"})->shape(), ElementsAre(0, 4));
  EXPECT_THAT(
      TensorFile::Open("many", {"", "query"}).status(),
      FailsWith(kInvalid,
                R"(many: no tensor is called "query": set --query-tensor to one of )"
                R"("\x1b[2J", "bf16", "empty", "f16", "f32", "ids", "one", "rows" and 1 more)"));
  EXPECT_THAT(TensorFile::Open("single", {"", "rows", "é"}).status(),
              FailsWith(kInvalid, R"(no tensor is called "rows": set --rows-tensor)"));
  EXPECT_THAT(TensorFile::Open("single", {"e", "rows"}).status(),
              FailsWith(kInvalid, R"(no tensor is called "e")"));
  EXPECT_THAT(TensorFile::Open("many", {"ids"}).status(),
              FailsWith(kInvalid, R"(tensor "ids" has dtype "I64", expected BF16)"));
}

TEST_F(SafetensorsTest, NoticesACutAtEveryByte) {
  const std::string whole =
      SafetensorsHeader({{"a", {2, 3}}, {"b", {4}}}).value() + std::string(40, '\0');
  EXPECT_TRUE(ParseTensorFile(whole, {"a"}).ok());
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(ParseTensorFile(whole.substr(0, size), {size == 0 ? "" : "a"}).status(),
                FailsWith(kInvalid, absl::StrCat("cut off: it has ", size, " bytes")));
  }
  EXPECT_THAT(ParseTensorFile(whole + "x", {"a"}).status(),
              FailsWith(kInvalid, "last tensor ends"));
}

// With 8 bytes of data.
absl::Status ParseJson(const std::string& json) {
  const uint64_t length = json.size();
  const std::string start(reinterpret_cast<const char*>(&length), sizeof length);
  return ParseTensorFile(start + json + "12345678", {"a"}).status();
}

TEST_F(SafetensorsTest, ToleratesOtherWritersButNotNonsense) {
  const auto entry = [](const char* shape, const char* offsets, const char* dtype = R"("F32")") {
    return absl::StrCat(R"("a":{"dtype":)", dtype, R"(,"shape":)", shape, R"(,"data_offsets":)",
                        offsets, "}");
  };
  const std::string good = entry("[2]", "[0,8]");
  for (const std::string& json :
       {" {" + good + "}\n ", R"({"__metadata__":null,)" + good + "}",
        "{" + good + R"(,"b":{"dtype":"NEW","data_offsets":[8,8],"more":{}}})"}) {
    EXPECT_EQ(ParseJson(json), absl::OkStatus()) << json;
  }
  const std::pair<std::string, const char*> cases[] = {
      {good + ",", "not a JSON object"},
      {"\"\xff\":1", "not a JSON object"},
      {R"("a":)" + std::string(100'000, '[') + std::string(100'000, ']'), "no valid data_offsets"},
      {entry("[2]", "[8,0]"), "no valid data_offsets"},
      {entry("[2]", "[0,8,8]"), "no valid data_offsets"},
      {entry("[2]", "[0,18446744073709551615]"), "no valid data_offsets"},
      {entry("[2]", "[0,9223372036854775807]"), "cut off"},
      {entry("[1]", "[4,8]"), "starts at 4, expected 0"},
      {good + R"(,"b":{"data_offsets":[4,8]})", "starts at 4, expected 8"},
      {entry("[1]", "[0,4]") + "," + entry("[1]", "[4,8]"), "starts at 4"},
      {entry("[3]", "[0,8]"), "has 8 bytes, and F32 of shape (3,) needs 12"},
      {entry("[-2,-1]", "[0,8]"), "no valid shape"},
      {entry("[2.0]", "[0,8]"), "no valid shape"},
      {entry("2", "[0,8]"), "no valid shape"},
      {entry("[4611686018427387906]", "[0,8]"), "too large"},
      {entry("[2]", "[0,8]", "7"), "no valid dtype"}};
  for (const auto& [entries, message] : cases) {
    EXPECT_THAT(ParseJson("{" + entries + "}"), FailsWith(kInvalid, message))
        << entries.substr(0, 99);
  }
  EXPECT_THAT(ParseTensorFile(std::string("\xff\xff\xff\x7f\0\0\0\0{}", 10), {}).status(),
              FailsWith(kInvalid, "expected at most 100000000"));
}

TEST_F(OutputFileTest, ReplacesAFileOnlyOnCommit) {
  WriteFile("result", "old");
  std::filesystem::permissions("result", std::filesystem::perms::owner_all);
  std::filesystem::create_symlink("result", "link");
  ASSERT_TRUE(OutputFile::Create("link").value()->Write("abandoned").ok());
  EXPECT_EQ(ReadFile("result"), "old");

  const auto file = OutputFile::Create("link").value();
  ASSERT_TRUE(file->Write("new").ok());
  ASSERT_TRUE(file->Flush().ok());
  ASSERT_TRUE(file->Commit().ok());
  EXPECT_EQ(ReadFile("result"), "new");
  EXPECT_EQ(std::filesystem::status("result").permissions(), std::filesystem::perms::owner_all);
  EXPECT_TRUE(std::filesystem::is_symlink("link"));
  EXPECT_THAT(FileNames(), UnorderedElementsAre("result", "link"));
}

TEST_F(OutputFileTest, WritesIntoAPipeInsteadOfReplacingIt) {
  ASSERT_EQ(mkfifo("pipe", 0600), 0);
  const pid_t reader = Spawn({"cat", "pipe"});
  {
    const auto file = OutputFile::Create("pipe").value();
    EXPECT_TRUE(file->Write("bytes").ok() && file->Flush().ok() && file->Commit().ok());
  }
  EXPECT_EQ(Finish(reader).out, "bytes");
  EXPECT_TRUE(std::filesystem::is_fifo("pipe"));
}

}  // namespace
}  // namespace mla::cli
