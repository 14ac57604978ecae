use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::*;

fn translate_with(
    dockerfile: &str,
    files: &[(&str, &str)],
    options: &Options,
) -> Result<Translation, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files.iter().chain(&[("Dockerfile", dockerfile)]) {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("-> ") {
            Some(target) => symlink(target, path).unwrap(),
            None => fs::write(path, content).unwrap(),
        }
    }
    let mut done = translate(&folder.path().join("Dockerfile"), folder.path(), options)
        .map_err(|why| format!("{why:#}"))?;
    let listings: Vec<_> = done.uploads.iter().map(names_in).collect();
    done.notes.extend(listings);
    Ok(done)
}

fn names_in(upload: &Upload) -> String {
    let mut tar = tar::Archive::new(crate::compression::decompress(upload.pack().unwrap()).unwrap());
    let names = tar.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string());
    names.collect::<Vec<_>>().join(" ")
}

fn actions(dockerfile: &str) -> Value {
    let done = translate_with(dockerfile, &[], &Options::default()).unwrap();
    done.stages.last().unwrap().steps.iter().map(|step| json!(step.action)).collect()
}

fn run(words: &[&str]) -> Value {
    json!({"run": {"command": words}})
}

#[test]
fn a_command_is_the_same_however_the_file_was_saved() {
    let dockerfile = "# syntax=docker/dockerfile:1\nfrom a\nrun one \\\n  # why\n\n  && two\nENTRYPOINT []\n\
                      SHELL [\"bash\", \"-ec\"]\nRUN <<EOF\nx\n# y\nEOF\nRUN [\"a b\", \"c\"]";
    let expected = json!([
        run(&["/bin/sh", "-c", "one   && two"]),
        run(&["bash", "-ec", "x\n# y\n"]),
        run(&["a b", "c"])
    ]);
    assert_eq!(actions(dockerfile), expected);
    assert_eq!(actions(&format!("\u{feff}{}\r\n", dockerfile.replace('\n', "\r\n"))), expected);
    let with_backticks = "# escape=`\nFROM a\nRUN <<E\nE\nRUN a `\n b\\\nWORKDIR c:\\`$x";
    let expected =
        [run(&["/bin/sh", "-c", ""]), run(&["/bin/sh", "-c", "a  b\\"]), json!({"workdir": r"c:\\\$x"})];
    assert_eq!(actions(with_backticks), json!(expected));
}

#[test]
fn here_documents_anywhere_in_a_command_go_to_the_shell_and_later_lines_keep_their_numbers() {
    let command = "cat << A >a && cat <<-'B' >b\nFROM x\nA\n\tit's\n\tB\n";
    let dockerfile = format!("FROM a\nRUN {command}RUN echo '<<no' $((1 << 2))");
    let expected = [run(&["/bin/sh", "-c", command]), run(&["/bin/sh", "-c", "echo '<<no' $((1 << 2))"])];
    assert_eq!(actions(&dockerfile), json!(expected));
    let done = translate_with(&dockerfile, &[], &Options::default()).unwrap();
    assert_eq!(done.stages[0].steps[1].label.as_deref(), Some("line 7: RUN echo '<<no' $((1 << 2))"));
}

#[test]
fn variables_keep_their_words_and_a_build_argument_is_plain_text() {
    let dockerfile =
        "ARG TAG=1 G=global\nFROM a:$TAG\nARG G NONE X=$PATH GIVEN=no\nENV A=\"b c\" D=$X\nENV OLD one two";
    let build_args =
        [("TAG", "2"), ("GIVEN", "$'"), ("TYPO", "")].map(|(name, value)| (name.into(), value.into()));
    let done =
        translate_with(dockerfile, &[], &Options { build_args: build_args.into(), ..Options::default() })
            .unwrap();
    assert_eq!(json!(done.stages[0].from), json!({"image": {"reference": "a:2"}}));
    let expected = json!([{"arg": {"G": "global"}}, {"arg": {"X": "$PATH"}}, {"arg": {"GIVEN": r"\$\'"}},
                          {"env": {"A": "\"b c\"", "D": "$X"}}, {"env": {"OLD": "one two"}}]);
    assert_eq!(done.stages[0].steps.iter().map(|step| json!(step.action)).collect::<Value>(), expected);
    assert_eq!(done.notes, ["no ARG uses the build argument TYPO"]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_built_and_in_the_order_of_need() {
    let dockerfile = "FROM a AS unused\nCOPY missing /\nRUN --mount=type=ssh x\nFROM b AS Goal\nCOPY --from=later /x /\n\
                      COPY --from=c:1 /y /\nFROM scratch AS later";
    let options = Options { target: Some("goal".into()), ..Options::default() };
    let done = translate_with(dockerfile, &[], &options).unwrap();
    let bases: Value = done.stages.iter().map(|stage| json!(stage.from)).collect();
    assert_eq!(bases, json!(["scratch", {"image": {"reference": "c:1"}}, {"image": {"reference": "b"}}]));
}

#[test]
fn a_copy_takes_what_it_names_and_nothing_that_is_ignored() {
    let files = [
        (
            ".dockerignore",
            "\u{feff}# secrets\r\n.env\r\n/logs/\r\n!logs/keep\r\n**/*.pyc\r\n.docker*\r\nDockerfile",
        ),
        (".env", ""),
        ("logs/a", ""),
        ("logs/keep", ""),
        ("src/[id].py", ""),
        ("src/deep/x.pyc", ""),
        ("src/out", "-> /etc/passwd"),
        ("link", "-> src/[id].py"),
    ];
    let dockerfile =
        "FROM a\nARG D=src\nCOPY . /\nCOPY $D logs /x/\nCOPY link none* y\nCOPY <<EOF /z/\n$D\nEOF";
    let done = translate_with(dockerfile, &files, &Options::default()).unwrap();
    let expected =
        ["link logs/keep src src/[id].py src/deep src/out", "[id].py deep keep out", "link", "EOF"];
    assert_eq!(done.notes, expected);
    for (source, why) in
        [(".env", "is not in"), ("../../etc/passwd", "is not in"), ("src/out", "leads out of")]
    {
        let refusal =
            translate_with(&format!("FROM a\nCOPY {source} /"), &files, &Options::default()).err().unwrap();
        assert!(refusal.contains("line 2: ") && refusal.contains(why), "{refusal}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_and_line() {
    for (line, why) in [
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN --mount=type=secret,id=a x", "RUN --mount=type=secret,id=a is not supported"),
        ("RUN --network=host x", "RUN --network is not supported"),
        ("ADD https://example.com/a /", "ADD of a URL is not supported"),
        ("COPY --parents a /", "COPY --parents is not supported"),
        ("COPY --chmod=u+x a /", "--chmod=u+x is not supported"),
        ("COPY $HOME/a /", "$HOME must be known"),
        ("COPY --from=0 a /", "need each other"),
        ("COPY --from=7 a /", "no such stage"),
        ("FROM --platform=linux/s390x a", "--platform=linux/s390x"),
        ("ENV A", "no value"),
        ("RUN cat <<EOF", "no line EOF"),
        ("RUNN x", "unknown instruction"),
    ] {
        let refusal =
            translate_with(&format!("FROM a\nRUN <<E\nE\n{line}\n"), &[], &Options::default()).err().unwrap();
        assert!(refusal.contains("line 4: ") && refusal.contains(why), "{refusal}");
    }
    assert!(translate_with("# empty\n", &[], &Options::default()).is_err());
}
