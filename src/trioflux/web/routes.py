"""The blueprints that make up the service."""

from trioflux.web.monitoring import monitoring
from trioflux.web.page.routes import page
from trioflux.web.protocols.ag_ui.routes import ag_ui
from trioflux.web.protocols.ai_sdk.routes import ai_sdk
from trioflux.web.protocols.mcp.routes import mcp
from trioflux.web.protocols.native.routes import sessions
from trioflux.web.protocols.openai.routes import openai_chat
from trioflux.web.protocols.plain.routes import chat

ROUTE_BLUEPRINTS = (sessions, chat, ai_sdk, ag_ui, openai_chat, mcp, monitoring, page)
