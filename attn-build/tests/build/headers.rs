use std::fs::{self, File};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use attn_build::cache::Cache;
use attn_build::compiler::{Compiler, Event};
use attn_build::nvcc::Nvcc;
use attn_build::templates::Templates;
use attn_spec::{Config, Dtype, Family, Kernel};

fn templates() -> Templates {
    Templates::read(&xtask::root().join("templates")).unwrap()
}

#[test]
fn every_header_compiles_alone_and_includes_only_downwards() {
    let (templates, folder) = (templates(), tempfile::tempdir().unwrap());
    let nvcc = Nvcc::new(&xtask::tools::toolkit().unwrap()).unwrap();
    templates.write_headers(folder.path()).unwrap();
    let layer = |path: &str| {
        ["attn/ptx/", "attn/core/", "attn/kernels/"]
            .iter()
            .position(|layer| path.starts_with(layer))
    };
    for (path, text) in templates
        .files()
        .iter()
        .filter_map(|(path, text)| Some((path.strip_prefix("include/")?, text)))
    {
        for included in text.lines().filter_map(|line| line.strip_prefix("#include <")) {
            assert!(
                included == "stddef.h>" || layer(included).unwrap() <= layer(path).unwrap(),
                "{path} includes {included}"
            );
        }
        let (_, log) = nvcc
            .compile(
                folder.path(),
                "alone",
                &format!("#include <{path}>\n"),
                "sm_90a".parse().unwrap(),
            )
            .unwrap();
        assert!(!log.contains("warning"), "{log}");
    }
}

#[test]
fn a_header_counts_by_its_contents_and_not_by_its_date() {
    let (copy, toolkit) = (tempfile::tempdir().unwrap(), xtask::tools::toolkit().unwrap());
    for (path, text) in templates().files() {
        attn_build::files::write_whole(&copy.path().join("templates").join(path), text.as_bytes())
            .unwrap();
    }
    let kernel = Kernel::new(
        Config { family: Family::Mma, ..Config::new(Dtype::F16, 64.into()) },
        "sm_80".parse().unwrap(),
    );
    let compiles = || {
        let (count, templates) =
            (AtomicUsize::new(0), Templates::read(&copy.path().join("templates")).unwrap());
        let compiler = Compiler {
            toolkit: &toolkit,
            templates: &templates,
            cache: Cache { folder: copy.path().join("cache"), limit: 1 << 20 },
        };
        compiler
            .compile(&[kernel], |event| {
                _ = count.fetch_add(matches!(event, Event::Compiled(_)).into(), Ordering::Relaxed)
            })
            .unwrap();
        count.into_inner()
    };
    let header = copy.path().join("templates/include/attn/core/softmax.cuh");
    let date =
        |time| File::options().append(true).open(&header).unwrap().set_modified(time).unwrap();
    assert_eq!(compiles(), 1);
    date(SystemTime::now());
    assert_eq!(compiles(), 0);
    fs::write(&header, fs::read_to_string(&header).unwrap() + "// edited\n").unwrap();
    date(SystemTime::UNIX_EPOCH);
    assert_eq!(compiles(), 1);
}
