//! Checks that a call's arguments agree with one another. Whether a kernel supports them is for the
//! rules to say.

use attn_spec::{Dtype, Layout, Mask, Softmax};

use super::extents::Extents;
use super::{Array, Request, Role, Sizes, Splits};
use crate::Result;
use crate::error::require;

pub(super) const AXES: &str = "as [batch, sequence, heads, dim]";

impl Request {
    /// Everything but where the buffers are and what is written.
    pub(crate) fn validate_inputs(&self) -> Result<Sizes> {
        let sizes = self.sizes();
        self.check_shapes(&sizes)?;
        self.check_bias(&sizes)?;
        self.check_scales(&sizes)?;
        self.check_options()?;
        for role in [Role::Sinks, Role::Slopes, Role::MaxLogit, Role::DSinks] {
            self.check_len(role, &[sizes.heads], "one for each query head")?;
        }
        Ok(sizes)
    }

    pub(crate) fn validate(&self) -> Result<Sizes> {
        let sizes = self.validate_inputs()?;
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|operand| operand.geometry.shape());
        let out = [q[0], q[1], q[2], v[3]];
        for ((name, operand), expected) in self.tensors().zip([out, q, k, v, out, q, k, v]) {
            let shape = operand.geometry.shape();
            require!(shape == expected, "{name} is {shape:?}, and must be {expected:?} {AXES}");
        }
        require!(
            self.out.dtype == Dtype::E4m3 || !self.arrays.has(Role::OutScale),
            "out_scale is for an e4m3 output, and this one is {}",
            self.out.dtype
        );
        let rows = q[0].saturating_mul(q[1]).saturating_mul(q[2]);
        let lse = self.arrays[Role::Lse].map_or(rows, |lse| lse.len);
        require!(
            lse >= rows,
            "lse has {lse} elements, and needs {rows} for [batch, heads, queries]"
        );

        let is_backward = self.gradients.is_some();
        if is_backward {
            require!(self.arrays.has(Role::Lse), "the backward pass needs the forward's lse");
            require!(
                !self.arrays.has(Role::MaxLogit) && self.options.splits.is_none(),
                "max_logit and splits belong to the forward pass; leave them out of the backward"
            );
        }
        require!(
            !self.arrays.has(Role::DSinks) || (is_backward && self.arrays.has(Role::Sinks)),
            "d_sinks needs a backward call with sinks"
        );

        let mut extents = Extents::default();
        self.tensors().enumerate().try_for_each(|(index, (name, operand))| {
            extents.add_tensor(name, operand, if is_backward { index > 4 } else { index == 0 })
        })?;
        self.bias.iter().try_for_each(|bias| extents.add_tensor("the bias", bias, false))?;
        for role in Role::ALL {
            let Some(Array { address, len }) = self.arrays[role] else { continue };
            let (len, is_written) = match role {
                Role::Lse => (rows, !is_backward),
                _ => (len, matches!(role, Role::MaxLogit | Role::DSinks | Role::Workspace)),
            };
            extents.add_array(role, Array { address, len }, is_written)?;
        }
        Ok(sizes)
    }

    fn check_len(&self, role: Role, allowed: &[u64], meaning: &str) -> Result<()> {
        let Some(Array { len, .. }) = self.arrays[role] else { return Ok(()) };
        require!(
            allowed.contains(&(len as u64)),
            "{} has {len} elements, and needs {}: {meaning}",
            role.name(),
            attn_spec::text::list(attn_spec::text::distinct(allowed)).replace(", ", " or ")
        );
        Ok(())
    }

    fn check_shapes(&self, sizes: &Sizes) -> Result<()> {
        let [q, k, v] = [&self.q, &self.k, &self.v].map(|operand| operand.geometry.shape());
        require!(
            k[..3] == v[..3],
            "k and v may differ only in head dim, and are {k:?} and {v:?} {AXES}"
        );
        require!(self.k.dtype == self.v.dtype, "k is {} and v is {}", self.k.dtype, self.v.dtype);
        let is_paged = sizes.layout == Layout::Paged;
        require!(
            (is_paged || q[0] == k[0]) && q[3] == k[3],
            "q and k must agree in {}head dim, and are {q:?} and {k:?} {AXES}",
            if is_paged { "" } else { "batch and " }
        );
        require!(q[2].is_multiple_of(k[2]), "q's {} heads are no multiple of k's {}", q[2], k[2]);
        if sizes.is_dense() {
            return Ok(());
        }

        require!(
            q[0] == 1,
            "packed queries are [tokens, heads, dim], and these have a batch of {}",
            q[0]
        );
        require!(
            self.arrays.len(Role::QStarts) > 0,
            "cu_seqlens_q is empty; even no sequences need its 0"
        );
        let (sequences, width) = (sizes.sequences, self.options.table_width as u64);
        self.check_len(Role::KvStarts, &[sequences + 1], "as many as cu_seqlens_q")?;
        self.check_len(Role::KvLens, &[sequences], "one fewer than cu_seqlens_q")?;
        self.check_len(
            Role::BlockTable,
            &[sequences.saturating_mul(width)],
            "a row for each sequence",
        )?;
        require!(
            self.arrays.has(Role::KvLens) == is_paged
                && self.arrays.has(Role::KvStarts) != is_paged,
            "packed keys need cu_seqlens_kv, and paged ones kv_lens with a block table"
        );
        require!(
            !is_paged || k[1] > 0,
            "a page must hold a key, and k is {k:?} as [pages, page size, heads, dim]"
        );
        require!(
            self.options.max_q_len != Some(0) || q[1] == 0,
            "max_q_len is 0, and there are {} queries",
            q[1]
        );
        Ok(())
    }

    fn check_bias(&self, sizes: &Sizes) -> Result<()> {
        let Some(bias) = &self.bias else { return Ok(()) };
        require!(
            bias.dtype == self.q.dtype,
            "the bias is {}, and q is {}",
            bias.dtype,
            self.q.dtype
        );
        let [batch, queries, heads, keys] = bias.geometry.shape().map(|size| size as u64);
        let covers_lengths = match sizes.is_dense() {
            true => [1, sizes.q.tokens].contains(&queries) && keys == sizes.kv.tokens,
            false => queries > 0 || sizes.q.tokens == 0,
        };
        require!(
            [1, sizes.sequences].contains(&batch)
                && [1, sizes.heads].contains(&heads)
                && covers_lengths,
            "the bias is {:?}, and must be [{} or 1, {} or 1, {}] as [batch, heads, queries, keys]",
            [batch, heads, queries, keys],
            sizes.sequences,
            sizes.heads,
            match sizes.is_dense() {
                true => format!("{} or 1, {}", sizes.q.tokens, sizes.kv.tokens),
                false => "the most queries or 1, the most keys".into(),
            }
        );
        Ok(())
    }

    fn check_scales(&self, sizes: &Sizes) -> Result<()> {
        let has_blocks = self.arrays.has(Role::QBlockScales);
        for (name, operand, role, block_role) in [
            ("q", &self.q, Role::QScale, Role::QBlockScales),
            ("k", &self.k, Role::KScale, Role::KBlockScales),
            ("v", &self.v, Role::VScale, Role::VBlockScales),
        ] {
            let (is_fp8, scale) = (operand.dtype == Dtype::E4m3, role.name());
            let given = [role, block_role].map(|role| self.arrays.has(role));
            require!(
                is_fp8 || given == [false; 2],
                "{scale} is for e4m3, and {name} is {}",
                operand.dtype
            );
            require!(
                !is_fp8 || given == [!has_blocks, has_blocks],
                "{name} is e4m3, and needs {scale}: by head or by block, like the other tensors"
            );
            if is_fp8 {
                let [batch, tokens, heads, dim] = operand.geometry.shape().map(|size| size as u64);
                let (tokens, dim) = if role == Role::VScale {
                    (tokens.div_ceil(32), dim)
                } else {
                    (tokens, dim / 32)
                };
                let blocks = [tokens, heads, dim].into_iter().fold(batch, u64::saturating_mul);
                self.check_len(role, &[1, heads], "one in all, or one for each head")?;
                self.check_len(block_role, &[blocks], "one for each block of 32")?;
            }
        }
        self.check_len(Role::OutScale, &[1, sizes.heads], "one in all, or one for each head")
    }

    fn check_options(&self) -> Result<()> {
        let options = &self.options;
        if let Some(scale) = options.scale {
            require!(
                (0.0..1e38).contains(&scale.abs()),
                "the scale is {scale:e}, and must be finite and below 1e38"
            );
        }
        if let Some(cap) = options.softcap {
            let ratio = (self.scale() / f64::from(cap)) as f32;
            require!(
                cap.is_normal()
                    && cap > 0.0
                    && cap < 1e38
                    && (ratio.is_normal() || self.scale() == 0.0),
                "the softcap is {cap:e}, and must be positive, and within 1e38 of both 1 and the scale"
            );
        }
        if let Some(dropout) = options.dropout {
            let chance = dropout.probability;
            require!(
                (0.0..1.0).contains(&chance),
                "the dropout is {chance}, and must be from 0 to below 1"
            );
        }
        match options.splits {
            Some(Splits::Count(count)) => require!(count > 0, "the keys cannot be in 0 splits"),
            Some(Splits::Size(keys)) => require!(
                keys > 0 && keys < 1 << 30 && keys.is_multiple_of(128),
                "the split size is {keys}, and must be a positive multiple of 128 below 2^30"
            ),
            _ => {}
        }
        let asks_for_window = options.mask.map(|mask| mask == Mask::Window);
        require!(
            asks_for_window.is_none_or(|asks| asks == options.window.is_some()),
            "a window's sizes go with `mask: window`, and with no other mask"
        );
        let asks_for_sinks = options.softmax.map(|softmax| softmax == Softmax::Learnable);
        require!(
            asks_for_sinks.is_none_or(|asks| asks == self.arrays.has(Role::Sinks)),
            "sinks go with `softmax: learnable`, and with no other softmax"
        );
        Ok(())
    }
}
