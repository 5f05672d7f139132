//! Running nvcc, and saying what its failures mean.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use attn_spec::Target;

use crate::files::{variable, write_whole};
use crate::toolkit::Toolkit;
use crate::{Error, Result};

/// Variables that nvcc reads itself, and that change what it writes.
pub const VARIABLES: &[&str] = &["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"];

/// `-lineinfo` goes to ptxas alone: it keeps the PTX in the cubin, and no path. The folder is relative
/// for the same reason, so cubins are the same bytes wherever they are built.
const FLAGS: &[&str] =
    &["-cubin", "-std=c++17", "-Iinclude", "-Xptxas", "-lineinfo", "-Xptxas", "-v"];

/// The command line that every compile shares.
#[derive(Debug)]
pub struct Nvcc {
    toolkit: Toolkit,
    launcher: Option<PathBuf>,
    arguments: Vec<OsString>,
    environment: Vec<(OsString, OsString)>,
}

impl Nvcc {
    /// Has `cc` form the command, with its host compiler (`CXX`) and launcher (`RUSTC_WRAPPER`).
    pub fn new(toolkit: &Toolkit) -> Result<Self> {
        let names_a_host = VARIABLES.iter().flat_map(|name| variable(name)).any(|flags| {
            ["-ccbin", "--compiler-bindir"]
                .iter()
                .any(|flag| flags.to_string_lossy().contains(flag))
        }) || variable("NVCC_CCBIN").is_some();
        // In CUDA mode, cc panics if CXX holds arguments beside the program.
        let cxx_has_arguments = std::env::vars_os().any(|(name, value)| {
            let name = name.to_string_lossy();
            name.split('_').any(|part| part == "CXX")
                && value.to_string_lossy().trim().contains(' ')
                && !Path::new(&value).is_file()
        });
        // Only device code is made, so the host compiler is this machine's even in a cross build.
        let triple = env!("ATTN_BUILD_TRIPLE");
        let tool = (cc::Build::new().cpp(true).cuda(!cxx_has_arguments).ccbin(!names_a_host))
            .host(triple)
            .target(triple)
            .opt_level(3)
            .debug(false)
            .no_default_flags(true)
            .inherit_rustflags(false)
            .warnings(false)
            .extra_warnings(false)
            .cargo_metadata(false)
            .cargo_warnings(false)
            .try_get_compiler()
            .map_err(|error| {
                Error::Failed(format!("no C++ compiler was found for nvcc to use: {error}"))
            })?;
        let command = tool.to_command();
        let arguments = match (cxx_has_arguments, names_a_host) {
            (false, _) => tool.args().to_vec(),
            (true, false) => vec![format!("-ccbin={}", tool.path().display()).into()],
            (true, true) => Vec::new(),
        };
        Ok(Self {
            toolkit: toolkit.clone(),
            launcher: Some(PathBuf::from(command.get_program()))
                .filter(|program| program != tool.path()),
            arguments: arguments.into_iter().chain(FLAGS.iter().map(OsString::from)).collect(),
            environment: (command.get_envs())
                .filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())))
                .collect(),
        })
    }

    /// The host compiler that nvcc is told to use, for a report.
    pub fn host_compiler(&self) -> String {
        let from_cc = || {
            self.arguments
                .iter()
                .find_map(|argument| Some(argument.to_str()?.strip_prefix("-ccbin=")?.into()))
        };
        variable("NVCC_CCBIN")
            .or_else(from_cc)
            .map_or("its host compiler".into(), |name| name.display().to_string())
    }

    /// Adds everything about the command that could change a cubin to a cache key.
    pub(crate) fn identify(&self, hasher: &mut blake3::Hasher) -> Result<()> {
        let from_environment = VARIABLES.iter().map(|name| variable(name).unwrap_or_default());
        for part in self.arguments.iter().cloned().chain(from_environment) {
            hasher.update(part.as_encoded_bytes()).update(&[0]);
        }
        self.toolkit.identify(hasher)
    }

    /// Compiles `source` in `folder`, which holds `include/`. Gives the cubin and ptxas's report.
    pub fn compile(
        &self,
        folder: &Path,
        name: &str,
        source: &str,
        target: Target,
    ) -> Result<(Vec<u8>, String)> {
        let (input, output) = (format!("{name}.cu"), format!("{name}.cubin"));
        write_whole(&folder.join(&input), source.as_bytes())?;
        let program = self.launcher.as_ref().unwrap_or(&self.toolkit.nvcc);
        let result = Command::new(program)
            .args(self.launcher.as_ref().map(|_| &self.toolkit.nvcc))
            .args(&self.arguments)
            .args([&format!("-arch={target}"), &input, "-o", &output])
            .envs(self.environment.iter().cloned())
            .current_dir(folder)
            .output()
            .map_err(Error::cannot("run", program))?;
        let log =
            String::from_utf8_lossy(&[&result.stdout[..], &result.stderr].concat()).into_owned();
        if !result.status.success() {
            return Err(Error::Failed(self.diagnose(name, &result, log.trim())));
        }
        let path = folder.join(output);
        Ok((fs::read(&path).map_err(Error::cannot("read nvcc's output", &path))?, log))
    }

    fn diagnose(&self, name: &str, result: &Output, log: &str) -> String {
        let version = self.toolkit.version;
        let line_with =
            |signs: &[&str]| log.lines().find(|line| signs.iter().any(|s| line.contains(s)));
        // A shell reports a child that died of SIGKILL as 137.
        let killed = matches!(result.status.code(), None | Some(9 | 137));
        if let Some(line) =
            line_with(&["unsupported GNU", "unsupported clang", "unsupported Microsoft"])
        {
            let complaint = line.find("unsupported").map_or(line, |at| &line[at..]);
            let complaint = complaint.split(" The nvcc flag").next().unwrap_or(complaint);
            format!(
                "the host compiler is too new for CUDA {version} ({complaint}). Set NVCC_CCBIN to an \
                 older one, such as g++-12, or use a newer toolkit"
            )
        } else if killed
            || line_with(&["Killed", "signal 9", "out of memory", "bad_alloc"]).is_some()
        {
            format!(
                "nvcc was killed while compiling {name}, most likely for lack of memory. Allow 1 GiB for \
                 each job, or run fewer with CARGO_BUILD_JOBS=1. Finished kernels are kept"
            )
        } else if line_with(&["host compiler properties", "Cannot find compiler"]).is_some() {
            format!(
                "nvcc cannot run a host C++ compiler. Install one, or name it in NVCC_CCBIN:\n{log}"
            )
        } else {
            format!("nvcc {version} failed to compile {name}:\n{log}")
        }
    }
}
