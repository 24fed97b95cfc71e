"""The look of Gradio's own controls. The rest is in static/."""

import gradio as gr

# Gradio's default fonts come from Google, which would break offline use and tell it of each visit.
THEME = gr.themes.Default(
    primary_hue="teal",
    neutral_hue="slate",
    radius_size="md",
    font=["system-ui", "sans-serif"],
    font_mono=["ui-monospace", "Menlo", "Consolas", "monospace"],
).set(
    background_fill_primary_dark="#0f141c",
    body_background_fill_dark="#0f141c",
    block_background_fill_dark="#151c27",
    input_background_fill_dark="#0f141c",
    block_info_text_color="*neutral_500",
    block_info_text_color_dark="*neutral_400",
    block_title_text_color="*body_text_color",
    block_title_text_color_dark="*body_text_color",
    block_title_text_weight="550",
    block_radius="10px",
    input_radius="8px",
    input_shadow="none",
    checkbox_border_color="*neutral_400",
    checkbox_border_color_dark="*neutral_400",
    color_accent="*primary_600",
    button_border_width="1px",
    button_large_radius="8px",
    button_medium_radius="8px",
    button_large_text_size="*text_md",
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_border_color="*primary_700",
    button_primary_border_color_dark="*primary_700",
    button_secondary_background_fill="*background_fill_primary",
    button_secondary_background_fill_dark="*block_background_fill",
    button_secondary_background_fill_hover="*neutral_100",
    button_secondary_border_color="*neutral_300",
    button_secondary_border_color_dark="*neutral_700",
    layout_gap="12px",
)
