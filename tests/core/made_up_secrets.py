"""The forms of keys and secret addresses. `<a32>` stands for 32 random characters, and the last such part is secret."""

import re
import string
import uuid

ALPHABETS = {
    "a": string.ascii_letters + string.digits,
    "b": string.ascii_letters + string.digits + "-_",
    "d": string.digits,
    "h": "0123456789abcdef",
    "l": string.ascii_lowercase + string.digits,
    "u": string.ascii_uppercase + string.digits,
}
KEYS = {
    "Anthropic": "sk-ant-api03-<b95>",
    "OpenAI": "sk-proj-<b120>",
    "OpenRouter": "sk-or-v1-<h64>",
    "DeepSeek": "sk-<h32>",
    "Google": "AIza<b35>",
    "Google OAuth": "GOCSPX-<b28>",
    "Google refresh token": "1//0<b100>",
    "Groq": "gsk_<a52>",
    "Fireworks": "fw_<a24>",
    "Cerebras": "csk-<l48>",
    "NVIDIA": "nvapi-<b64>",
    "Replicate": "r8_<a37>",
    "Together": "tgp_v1_<b43>",
    "Hugging Face": "hf_<a34>",
    "Pinecone": "pcsk_<a6>_<a62>",
    "LangSmith": "lsv2_pt_<h10>_<h32>",
    "Tavily": "tvly-dev-<a32>",
    "Voyage": "pa-<b43>",
    "Jina": "jina_<a60>",
    "Firecrawl": "fc-<h32>",
    "AWS": "AKIA<u16>",
    "GitHub": "ghp_<a36>",
    "GitHub, fine-grained": "github_pat_<a22>_<a59>",
    "GitLab": "glpat-<b20>",
    "GitLab runner": "glrt-<b20>",
    "npm": "npm_<a36>",
    "Docker Hub": "dckr_pat_<b27>",
    "RubyGems": "rubygems_<h48>",
    "Slack": "xoxb-<d12>-<d12>-<a24>",
    "Telegram": "<d10>:AA<b33>",
    "Linear": "lin_api_<a40>",
    "Notion": "ntn_<d11><a35>",
    "Notion, older": "secret_<a43>",
    "Atlassian": "ATATT3<b180>",
    "Airtable": "pat<a14>.<h64>",
    "Figma": "figd_<b40>",
    "HubSpot": "pat-na1-<uuid>",
    "Stripe": "sk_live_<a99>",
    "Square": "sq0atp-<b22>",
    "Shopify": "shpat_<h32>",
    "SendGrid": "SG.<b22>.<b43>",
    "Resend": "re_<a8>_<a24>",
    "Mailgun": "key-<h32>",
    "Brevo": "xkeysib-<h64>-<a16>",
    "DigitalOcean": "dop_v1_<h64>",
    "Databricks": "dapi<h32>",
    "Supabase": "sbp_<h40>",
    "Supabase secret": "sb_secret_<b31>",
    "Netlify": "nfp_<a36>",
    "PlanetScale": "pscale_tkn_<b43>",
    "Doppler": "dp.pt.<a43>",
    "Vault": "hvs.<b90>",
    "Tailscale": "tskey-auth-<a12>-<a32>",
    "Grafana": "glsa_<h8>_<a32>",
    "Sentry": "sntryu_<h64>",
    "New Relic": "NRAK-<u27>",
    "Postman": "PMAK-<h24>-<h34>",
    "age": "AGE-SECRET-KEY-1<u58>",
    "JWT": "eyJ<b30>.eyJ<b60>.<b43>",
}
URLS = {
    "Telegram URL": "https://api.telegram.org/bot<d10>:AA<b33>/sendMessage",
    "Telegram URL, escaped": "https://api.telegram.org/file/bot<d10>%3AAA<b33>/a.jpg",
    "Telegram path": "url: /bot<d10>:AA<b33>/getMe",
    "Discord": "https://discord.com/api/webhooks/<d18>/<b68>",
    "Discord path": "url: /api/webhooks/<d18>/<b68>",
    "Discord interaction": "https://discord.com/api/v10/interactions/<d18>/<a150>/callback",
    "Slack webhook": "https://hooks.slack.com/services/T<u10>/B<u10>/<a24>",
    "Slack path": "url: /services/T<u10>/B<u10>/<a24>",
    "Slack response": "https://hooks.slack.com/actions/T<u10>/<d13>/<a24>",
    "Teams": "https://acme.webhook.office.com/webhookb2/<uuid>@<uuid>/IncomingWebhook/<h32>/<uuid>",
    "Power Automate": "https://prod-1.westus.logic.azure.com/workflows/<h32>/triggers/manual/run?sv=1.0&sig=<b43>",
    "Zapier": "https://hooks.zapier.com/hooks/catch/<d7>/<l7>/",
    "Make": "https://hook.eu1.make.com/<l32>",
    "IFTTT": "https://maker.ifttt.com/trigger/door/with/key/<b22>",
    "Feishu": "https://open.feishu.cn/open-apis/bot/v2/hook/<uuid>",
    "Mattermost": "https://chat.example.com/hooks/<l26>",
    "n8n": "https://n8n.example.com/webhook/<uuid>",
    "Infura": "https://mainnet.infura.io/v3/<h32>",
    "Infura socket": "wss://mainnet.infura.io/ws/v3/<h32>",
    "Alchemy": "https://eth-mainnet.g.alchemy.com/v2/<b32>",
    "QuickNode": "https://a-b.quiknode.pro/<h40>/",
    "Healthchecks": "https://hc-ping.com/<uuid>",
    "ExchangeRate": "https://v6.exchangerate-api.com/v6/<h24>/latest/USD",
    "Google Maps": "https://maps.example.com/api/geocode?address=Oslo&key=<a32>",
    "Azure function": "https://acme.azurewebsites.net/api/run?code=<b54>",
    "OpenWeather": "https://api.openweathermap.org/data/2.5/weather?q=Oslo&appid=<h32>",
    "Password reset": "https://example.com/reset-password/<b43>",
    "Invitation": "https://example.com/invite/<a32>",
    "Token in a path": "https://example.com/api/token/<h40>/orders",
    "Key of an API": "https://api.example.com/v1/<a40>/orders",
    "Escaped in JSON": r"https:\/\/discord.com\/api\/webhooks\/<d18>\/<b68>",
}


def made_up(pattern, chance):
    """Return a text of that form, and its secret part."""
    parts = []

    def fill(found):
        if found[1] == "uuid":
            parts.append(str(uuid.UUID(int=chance.getrandbits(128), version=4)))
        else:
            parts.append("".join(chance.choices(ALPHABETS[found[1][0]], k=int(found[1][1:]))))
        return parts[-1]

    return re.sub(r"<(uuid|[a-z]\d+)>", fill, pattern), parts[-1]
