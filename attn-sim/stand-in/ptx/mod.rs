//! PTX text as a syntax tree.

mod lexer;
mod parser;

pub(crate) use parser::parse;

/// Something that cannot be parsed or decoded.
#[derive(Debug, Clone)]
pub(crate) struct SourceError {
    pub(crate) line: u32,
    pub(crate) message: String,
}

#[derive(Debug, Default)]
pub(crate) struct Module {
    /// The ISA version: 87 is 8.7.
    pub(crate) version: u32,
    pub(crate) target: Target,
    pub(crate) variables: Vec<Variable>,
    pub(crate) functions: Vec<Function>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) sm: u32,
    /// `a` or `f`.
    pub(crate) suffix: Option<char>,
}

#[derive(Debug, Default)]
pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) is_entry: bool,
    pub(crate) results: Vec<Variable>,
    pub(crate) parameters: Vec<Variable>,
    /// Directives such as `.maxntid`, with their numbers.
    pub(crate) directives: Vec<(String, Vec<u32>)>,
    pub(crate) body: Vec<Statement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Register,
    Parameter,
    Local,
    Shared,
    /// Also constant memory, which nothing here needs to tell apart.
    Global,
    Generic,
}

#[derive(Clone, Debug)]
pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) space: Space,
    /// The name of an element's type.
    pub(crate) ty: String,
    pub(crate) element_bits: u32,
    pub(crate) alignment: u64,
    /// `None` for an array without a size.
    pub(crate) elements: Option<u64>,
    /// `n` in `%r<n>`.
    pub(crate) numbered: Option<u32>,
    pub(crate) initial: Vec<Operand>,
}

impl Variable {
    pub(crate) fn bytes(&self) -> u64 {
        self.elements.unwrap_or(0).saturating_mul(u64::from(self.element_bits / 8))
    }
}

#[derive(Debug)]
pub(crate) enum Statement {
    Declare(Variable),
    Label(String),
    /// `name: .branchtargets a, b;`
    Targets(String, Vec<String>),
    Block(Vec<Statement>),
    Instruction(Instruction),
}

#[derive(Debug)]
pub(crate) struct Instruction {
    pub(crate) line: u32,
    pub(crate) guard: Option<Operand>,
    /// The opcode with its modifiers.
    pub(crate) name: String,
    pub(crate) operands: Vec<Operand>,
}

#[derive(Clone, Debug)]
pub(crate) enum Operand {
    /// A register, variable or label, plus an offset.
    Name(String, i64),
    /// `!p`
    Not(String),
    Integer(i64),
    /// `0f3F800000`, which keeps its exact bits.
    Single(u32),
    Double(f64),
    /// `{a, b}`, `(a, b)` or `a|b`.
    Group(Vec<Operand>),
    /// `[a + 4]` or `[a, b]`.
    Address(Vec<Operand>),
}
