// The .npy reader and writer against the real numpy, and the safe replacement of files.
#include <sys/stat.h>

#include "absl/strings/str_cat.h"
#include "client/cli/npy.h"
#include "client/cli/output_file.h"
#include "tests/client/workspace.h"

namespace mla::cli {
namespace {

using NpyTest = Workspace;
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
    const auto file = NpyFile::Open(name);
    ASSERT_TRUE(file.ok()) << file.status();
    EXPECT_THAT(file->shape(), ElementsAre(2, 3, 4, 5));
    EXPECT_EQ(file->is_float16(), name.starts_with("f2"));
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
open("text", "w").write("1,2,3")
)"));
  const std::pair<const char*, const char*> cases[] = {
      {"int.npy", "dtype is '<i8', expected float16, float32 or float64"},
      {"complex.npy", "dtype is '<c8'"},
      {"object.npy", "dtype is '|O'"},
      {"struct.npy", "dtype is structured"},
      {"archive.npz", "this is a zip archive"},
      {"pipe", "not a regular file"},
      {".", "not a regular file"},
      {"empty", "the file is empty"},
      {"text", "this is not a .npy file"}};
  for (const auto& [name, message] : cases) {
    EXPECT_THAT(NpyFile::Open(name).status(),
                FailsWith(kInvalid, absl::StrCat(name, ": ", message)));
  }
  EXPECT_THAT(NpyFile::Open("absent").status(), FailsWith(absl::StatusCode::kNotFound, "absent"));
  EXPECT_THAT(NpyFile::Open("huge.npy")->ReadRows(0, 2).status(),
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
