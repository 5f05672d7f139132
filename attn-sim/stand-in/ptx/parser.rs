//! A recursive-descent parser. It knows the grammar, and no instruction.

use super::lexer::{Token, tokens};
use super::{
    Function, Instruction, Module, Operand, SourceError, Space, Statement, Target, Variable,
};

type Result<T> = std::result::Result<T, SourceError>;

const MAX_NESTING: u32 = 128;

pub(crate) fn parse(source: &str) -> Result<Module> {
    Parser { tokens: tokens(source), next: 0, nesting: 0 }.module()
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
    nesting: u32,
}

impl<'a> Parser<'a> {
    /// The next token, which is empty at the end.
    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.text)
    }

    fn line(&self) -> u32 {
        self.tokens.get(self.next).or(self.tokens.last()).map_or(1, |token| token.line)
    }

    fn expected<T>(&self, what: &str) -> Result<T> {
        let found = if self.peek().is_empty() { "the end" } else { self.peek() };
        Err(SourceError { line: self.line(), message: format!("expected {what}, found `{found}`") })
    }

    fn take(&mut self) -> Result<&'a str> {
        let text = self.peek();
        if text.is_empty() {
            return self.expected("more");
        }
        self.next += 1;
        Ok(text)
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text) { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    fn name(&mut self) -> Result<String> {
        if !self.peek().starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c)) {
            return self.expected("a name");
        }
        self.take().map(str::to_owned)
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while !self.peek().is_empty() && self.line() == line {
            self.next += 1;
        }
    }

    fn skip_through(&mut self, end: &str) -> Result<()> {
        while self.take()? != end {}
        Ok(())
    }

    fn nested<T>(&mut self, inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.nesting == MAX_NESTING {
            return self.expected("shallower nesting");
        }
        self.nesting += 1;
        let result = inner(self);
        self.nesting -= 1;
        result
    }

    /// Items with commas between them, through `end`.
    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() && !self.eat(",") {
                return self.expected(&format!("`,` or `{end}`"));
            }
            items.push(self.nested(&item)?);
        }
        Ok(items)
    }

    fn module(mut self) -> Result<Module> {
        let mut module = Module::default();
        if !self.eat(".version") {
            return self.expected("`.version`");
        }
        module.version =
            self.peek().replace('.', "").parse().or_else(|_| self.expected("a version"))?;
        self.next += 1;
        self.expect(".target")?;
        module.target = target(self.peek()).map_or_else(|| self.expected("a target"), Ok)?;
        self.next += 1;
        while self.eat(",") {
            self.take()?;
        }
        loop {
            match self.peek() {
                "" => return Ok(module),
                ".address_size" => {
                    self.next += 1;
                    self.expect("64")?;
                }
                ".file" => self.skip_line(),
                ".section" => self.skip_through("}")?,
                ".pragma" => self.skip_through(";")?,
                ".visible" | ".extern" | ".weak" | ".common" => self.next += 1,
                ".entry" | ".func" => module.functions.extend(self.function()?),
                _ => module.variables.extend(self.declaration()?),
            }
        }
    }

    /// A function, or nothing for a prototype.
    fn function(&mut self) -> Result<Option<Function>> {
        let mut function = Function { is_entry: self.take()? == ".entry", ..Function::default() };
        let parameter =
            |parser: &mut Self| parser.attributes().and_then(|like| parser.declarator(&like));
        if self.eat("(") {
            function.results = self.list(")", parameter)?;
        }
        function.name = self.name()?;
        if self.eat("(") {
            function.parameters = self.list(")", parameter)?;
        }
        while self.peek().starts_with('.') {
            let (name, mut numbers) = (self.take()?, Vec::new());
            if name == ".pragma" {
                self.skip_through(";")?;
            }
            while self.peek().starts_with(|c: char| c.is_ascii_digit()) {
                numbers.push(self.count()? as u32);
                self.eat(",");
            }
            function.directives.push((name.to_owned(), numbers));
        }
        if self.eat(";") {
            return Ok(None);
        }
        function.body = self.block()?;
        Ok(Some(function))
    }

    fn block(&mut self) -> Result<Vec<Statement>> {
        self.expect("{")?;
        let mut body = Vec::new();
        while !self.eat("}") {
            match self.peek() {
                "{" => body.push(Statement::Block(self.nested(Self::block)?)),
                ";" => self.next += 1,
                ".loc" => self.skip_line(),
                ".pragma" => self.skip_through(";")?,
                word if word.starts_with('.') => {
                    body.extend(self.declaration()?.into_iter().map(Statement::Declare))
                }
                _ if self.tokens.get(self.next + 1).is_some_and(|token| token.text == ":") => {
                    let label = self.name()?;
                    self.next += 1;
                    body.push(match self.eat(".branchtargets") {
                        true => Statement::Targets(label, self.list(";", Self::name)?),
                        false => Statement::Label(label),
                    });
                }
                _ => body.push(Statement::Instruction(self.instruction()?)),
            }
        }
        Ok(body)
    }

    fn declaration(&mut self) -> Result<Vec<Variable>> {
        self.eat(".extern");
        let like = self.attributes()?;
        self.list(";", |parser| parser.declarator(&like))
    }

    /// The space, type and alignment that begin a declaration.
    fn attributes(&mut self) -> Result<Variable> {
        let space = match self.peek() {
            ".reg" => Space::Register,
            ".param" => Space::Parameter,
            ".local" => Space::Local,
            ".shared" => Space::Shared,
            ".global" | ".const" => Space::Global,
            _ => return self.expected("a directive that the simulator knows"),
        };
        self.next += 1;
        let (mut ty, mut bits, mut width, mut alignment, mut is_pointer) = ("", 0, 1, 0, false);
        while let Some(word) = self.peek().strip_prefix('.') {
            self.next += 1;
            match word {
                // After `.ptr`, a space and an alignment describe what is pointed at.
                "ptr" => is_pointer = true,
                "global" | "const" | "shared" | "local" if is_pointer => {}
                "align" if is_pointer => drop(self.count()?),
                "align" => alignment = self.count()?,
                "v2" => width = 2,
                "v4" => width = 4,
                _ => {
                    let Some(known) = type_bits(word) else {
                        self.next -= 1;
                        return self.expected("a type");
                    };
                    (ty, bits) = (word, known);
                }
            }
        }
        if bits == 0 {
            return self.expected("a type");
        }
        let alignment = alignment.max(u64::from(bits.div_ceil(8)) * width);
        let (name, ty) = (String::new(), ty.to_owned());
        Ok(Variable {
            name,
            space,
            ty,
            element_bits: bits,
            alignment,
            elements: Some(width),
            numbered: None,
            initial: vec![],
        })
    }

    fn declarator(&mut self, like: &Variable) -> Result<Variable> {
        let mut variable = Variable { name: self.name()?, ..like.clone() };
        if self.eat("<") {
            variable.numbered = Some(self.count()? as u32);
            self.expect(">")?;
        }
        while self.eat("[") {
            let size = if self.peek() == "]" { None } else { Some(self.count()?) };
            variable.elements = variable.elements.zip(size).map(|(a, b)| a.saturating_mul(b));
            self.expect("]")?;
        }
        if self.eat("=") {
            flatten(self.operand()?, &mut variable.initial);
            variable.elements.get_or_insert(variable.initial.len() as u64);
        }
        Ok(variable)
    }

    fn instruction(&mut self) -> Result<Instruction> {
        let guard = if self.eat("@") { Some(self.single()?) } else { None };
        let line = self.line();
        let mut name = self.name()?;
        while self.peek().starts_with('.') {
            name += self.take()?;
        }
        Ok(Instruction { line, guard, name, operands: self.list(";", Self::operand)? })
    }

    fn operand(&mut self) -> Result<Operand> {
        let first = self.single()?;
        Ok(if self.eat("|") { Operand::Group(vec![first, self.single()?]) } else { first })
    }

    fn single(&mut self) -> Result<Operand> {
        if self.eat("{") {
            return self.list("}", Self::operand).map(Operand::Group);
        } else if self.eat("[") {
            return self.list("]", Self::operand).map(Operand::Address);
        } else if self.eat("(") {
            return self.list(")", Self::operand).map(Operand::Group);
        } else if self.eat("!") {
            return self.name().map(Operand::Not);
        }
        let mut operand = self.term()?;
        while let (Operand::Name(_, sum) | Operand::Integer(sum), "+" | "-") =
            (&mut operand, self.peek())
        {
            self.eat("+");
            let Operand::Integer(more) = self.term()? else {
                return self.expected("an integer offset");
            };
            *sum = sum.wrapping_add(more);
        }
        Ok(operand)
    }

    fn term(&mut self) -> Result<Operand> {
        let negative = self.eat("-");
        if !negative && !self.peek().starts_with(|c: char| c.is_ascii_digit()) {
            return Ok(Operand::Name(self.name()?, 0));
        }
        let Some(number) = number(self.peek()) else { return self.expected("a number") };
        self.next += 1;
        Ok(match number {
            Operand::Integer(n) if self.eat("*") => {
                Operand::Integer(n.wrapping_mul(self.count()? as i64).wrapping_mul(if negative {
                    -1
                } else {
                    1
                }))
            }
            Operand::Integer(n) if negative => Operand::Integer(n.wrapping_neg()),
            Operand::Single(bits) if negative => Operand::Single(bits ^ 1 << 31),
            Operand::Double(x) if negative => Operand::Double(-x),
            number => number,
        })
    }

    fn count(&mut self) -> Result<u64> {
        let Some(Operand::Integer(count @ 0..)) = number(self.peek()) else {
            return self.expected("a count");
        };
        self.next += 1;
        Ok(count as u64)
    }
}

fn target(word: &str) -> Option<Target> {
    let word = word.strip_prefix("sm_")?;
    let suffix = word.chars().last().filter(|c| matches!(c, 'a' | 'f'));
    Some(Target { sm: word.trim_end_matches(['a', 'f']).parse().ok()?, suffix })
}

fn type_bits(name: &str) -> Option<u32> {
    match name {
        "pred" => Some(1),
        "f16x2" => Some(32),
        _ => name
            .strip_prefix(['b', 'u', 's', 'f'])?
            .parse()
            .ok()
            .filter(|bits| [8, 16, 32, 64].contains(bits)),
    }
}

fn number(word: &str) -> Option<Operand> {
    let word = word.to_ascii_lowercase();
    let integer =
        |digits: &str, radix| u64::from_str_radix(digits.trim_end_matches('u'), radix).ok();
    let bits = match word.split_at_checked(2) {
        Some(("0f", digits)) => {
            return Some(Operand::Single(integer(digits, 16)?.try_into().ok()?));
        }
        Some(("0d", digits)) => return Some(Operand::Double(f64::from_bits(integer(digits, 16)?))),
        Some(("0x", digits)) => integer(digits, 16),
        Some(("0b", digits)) => integer(digits, 2),
        _ if word.contains(['.', 'e']) => return word.parse().ok().map(Operand::Double),
        _ => integer(&word, if word.starts_with('0') { 8 } else { 10 }),
    };
    bits.map(|bits| Operand::Integer(bits as i64))
}

fn flatten(operand: Operand, into: &mut Vec<Operand>) {
    match operand {
        Operand::Group(items) => items.into_iter().for_each(|item| flatten(item, into)),
        single => into.push(single),
    }
}
